"""From finished run folders to tables, figures and a page."""
