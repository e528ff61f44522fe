"""One placement answers both "where?" and "why not?"."""
