"""Tables and documents: files to texts and back, each a thin layer over a library."""
