"""The HTML report (`page`), text tables (`tables`), and how figures are worded (`wording`). No torch here."""
