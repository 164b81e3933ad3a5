"""What the tests of the status page look for in a browser."""

HOSTILE = """"'><img/src=x/onerror=document.title='owned'><script>document.title='owned'</script>"""
ADMIN_KEY = "<admin>&key"
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
# Each piece of text whose contrast with what is behind it is below WCAG's 4.5 to 1.
FAINT_TEXT = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminanceAfter = (colour) => {
    pixel.fillStyle = colour;
    pixel.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (node) => [...node.childNodes].some((each) => each.nodeType === 3 && each.data.trim());
  return [...document.querySelectorAll("body *")].filter((node) => {
    if (!node.checkVisibility() || !(hasText(node) || node.placeholder)) return false;
    const layers = [];
    for (let each = node; each; each = each.parentElement) layers.unshift(getComputedStyle(each));
    const behind = layers.map((layer) => luminanceAfter(layer.backgroundColor)).at(-1);
    const text = luminanceAfter(getComputedStyle(node, node.placeholder ? "::placeholder" : null).color);
    return Math.max(text / behind, behind / text) < 4.5 || layers.some((layer) => layer.opacity < 1);
  }).map((node) => node.outerHTML);
}"""


def overflow_px(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def assert_readable_at_every_width(page):
    for scheme, width_px in (("dark", 320), ("dark", 900), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width_px, "height": 700})
        assert (overflow_px(page) <= 0, page.evaluate(FAINT_TEXT)) == (True, [])
    assert (page.locator("main img, main script").count(), page.title()) == (0, "warmroute")
