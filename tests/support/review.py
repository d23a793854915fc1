"""A real `rcal review`, and requests to it."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from tests.support.commands import BIN


class Review:
    def __init__(self, folder, *options):
        command = [BIN / "rcal", "review", folder, "--no-browser", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        self.root, _, self.token = self.url.partition("?token=")
        assert self.token, "it did not start"

    def request(self, path, body=None, headers={}, **query):  # noqa: B006
        """The status and the bytes."""
        url = f"{self.root}{path}?{urllib.parse.urlencode({'token': self.token} | query)}"
        data = body and json.dumps(body).encode()
        try:
            answer = urllib.request.urlopen(
                urllib.request.Request(url, data, {"Content-Type": "application/json"} | headers)
            )
        except urllib.error.HTTPError as error:
            answer = error
        return answer.status, answer.read()

    def api(self, path, body=None, **query):
        status, data = self.request(f"api/{path}", body, **query)
        assert status == 200, data
        return json.loads(data)

    def cards(self, **query):
        page = self.api("images", **query)
        return page["cards"] + (self.cards(**query | {"start": page["next"]}) if page["next"] else [])

    def decide(self, verdict, cards, **more):
        return self.api(
            "decide", {"verdict": verdict, "images": [[c["id"], c["action"]] for c in cards], **more}
        )

    def decide_all(self, verdict, **query):
        return self.decide(verdict, self.api("matching", **query))

    def kill(self):
        self.process.kill()
        self.process.communicate()


@contextlib.contextmanager
def reviewing(folder, *options):
    """Always ends with a kill, which must lose nothing."""
    review = Review(folder, *options)
    try:
        yield review
    finally:
        review.kill()
