"""A page of the panel as its reader sees it."""

import html
import re

from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed


def until(condition):
    """Wait for something that stays true once it is. The limit only ends a test that has failed."""
    return Retrying(retry=retry_if_not_result(bool), stop=stop_after_delay(120), wait=wait_fixed(0.1))(condition)


def main_of(reply):
    return re.search("<main.*</main>", reply.text, re.S)[0]


def text_of(reply):
    """Tags that sit inside a sentence leave no gap."""
    inline = re.sub(r"</?time[^>]*>", "", main_of(reply))
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inline)).split())
