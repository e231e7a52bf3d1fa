"""An export's folder: its side files and card, the work so far, and moving it into place."""
