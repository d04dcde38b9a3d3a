"""Plots and HTML. Pages need jinja2 and Pillow only; matplotlib is imported by `plots` alone."""
