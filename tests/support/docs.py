"""The examples in the docs."""

import re

from .commands import ROOT


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
