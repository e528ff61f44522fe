from tools.reference import DIRECTORY, PAGES, render

for name in PAGES:
    (DIRECTORY / name).write_text(render(name), encoding="utf-8")
