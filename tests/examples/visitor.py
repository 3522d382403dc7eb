from playwright.sync_api import expect


class Site:
    """examples/browser on a server, and one visitor."""

    def __init__(self, root, url, browser):
        self.root, self.url, self.page = root, url, browser.new_page()
        self.urls, self.faults = [], []
        browser.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda error: self.faults.append(error))

    def publish(self, folder):
        """Returns the folder's name on the server."""
        name = f"{folder.parent.name}-{folder.name}"
        if not (self.root / name).exists():
            (self.root / name).symlink_to(folder)
        return name

    def visit(self, folder, device="WebAssembly"):
        self.page.goto(f"{self.url}?model={self.publish(folder)}")
        if device != "WebAssembly":
            expect(self.page.locator("#webgpu")).to_be_enabled()
            self.page.get_by_label("Device").select_option(label=device)
        self.page.locator("#go:enabled, #problem:visible").first.wait_for()

    def start(self, prompt, max_tokens, temperature=0):
        assert self.page.locator("#go").is_enabled(), self.text("problem")
        self.page.locator("#prompt").fill(prompt)
        self.page.get_by_label("Max tokens").fill(str(max_tokens))
        self.page.get_by_label("Temperature").fill(str(temperature))
        self.page.locator("#go").click()

    def complete(self, *request):
        self.start(*request)
        expect(self.page.locator("#go")).not_to_have_text("Stop", timeout=900_000)
        assert not self.text("problem")
        return self.text("text")

    def text(self, element):
        return self.page.locator(f"#{element}").text_content()

    def evaluate(self, function, *arguments):
        """Calls a JavaScript function, which may import the example's modules."""
        if not self.page.url.endswith("package.json"):
            self.page.goto(f"{self.url}package.json")
        return self.page.evaluate(f"(given) => ({function})(...given)", list(arguments))
