"""The one way to own a result folder. instep deletes or replaces only what it wrote."""

from instep._runs.claims import Claim, claim, claim_on_rank_0, new_folder
from instep._runs.ownership import check_replaceable, holds_logs, is_own

__all__ = ["Claim", "check_replaceable", "claim", "claim_on_rank_0", "holds_logs", "is_own", "new_folder"]
