"""The debugger: a plain session, the HTML and figures that show it, and one widget around them."""
