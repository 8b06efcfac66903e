"""HTML that is escaped by type: only `Markup` goes into a page as it is."""
