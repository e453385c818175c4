"""The parts of timeline.py. run.py calls plan, play, contents and page, in that order.

The folder web holds the page's HTML, CSS and JavaScript.
"""
