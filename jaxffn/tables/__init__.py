"""From any source of rows to one Table. Arrow stops here."""
