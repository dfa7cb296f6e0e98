"""What runs in the script's process. Its Python may be an old one without instep, so this stands alone."""

from .recorder import install

__all__ = ["install"]
