"""A table's rows on their way in from lists and files, and its results and failed rows on their way out."""
