"""Each report, declared once for the terminal, files, HTML, notebooks and the docs."""
