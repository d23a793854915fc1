"""Use the review page as a person does."""

from playwright.sync_api import expect

from tests.support.commands import wait_until

GLANCE = 350  # Milliseconds.


def shown_keys(page):
    expect(page.locator("#grid figure").first).to_be_visible()
    return page.locator("#grid .key").all_inner_texts()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def look(page):
    """At a picture that stands alone."""
    if (picture := page.locator("#sample-card img:visible, #enlarged-picture img:visible")).count():
        expect(picture).to_have_js_property("complete", True)
        page.wait_for_timeout(GLANCE)


def take_steps(page, *keys):
    """Each after a look, and once the one before is saved."""
    for key in keys:
        look(page)
        page.locator("#message").evaluate("message => message.replaceChildren()")
        page.keyboard.press(key)
        expect(page.locator("#message")).not_to_have_text("")
        expect(page.locator("#message")).not_to_have_text("Saving…")


def pick(page, text):
    expect(page.locator("#picker")).to_be_visible()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


class HeldSaves:
    """The page's decisions reach the server only when they are released."""

    def __init__(self, page):
        self.page, self.waiting = page, []
        page.route("**/api/decide?*", lambda route: self.waiting.append(route))
        # On a busy machine, a request can still pass after `route` returns.
        page.route("**/routed", lambda route: route.fulfill())
        wait_until(lambda: page.evaluate("async () => (await fetch('routed')).ok"))

    def release(self, fail=False):
        wait_until(lambda: self.page.wait_for_timeout(10) or self.waiting)
        route = self.waiting.pop(0)
        route.abort() if fail else route.continue_()
