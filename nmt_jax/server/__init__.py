"""An HTTP server with LibreTranslate's API, and a page for browsers."""
