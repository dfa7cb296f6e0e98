"""From the ranks' records to figures, a diagnosis and pages."""
