"""Draw charts and pages of text, and write prompts about them, as data for a target with images.

    python scripts/bench/pictures.py FOLDER --count 2000 --held-out 256

It writes three files of conversations, whose answers are true but brief:

- `images.jsonl` asks about the pictures in `FOLDER/pictures`.
- `text.jsonl` asks the same questions about the same numbers and sentences, given as text.
- `held-out.jsonl` asks about other pictures.
"""

import argparse
import json
import random
import textwrap
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

COLOURS = ["red", "blue", "green", "orange", "purple", "brown", "gray", "pink"]
MEASURES = [
    "Sales",
    "Visitors",
    "Rainfall",
    "Exports",
    "Profit",
    "Downloads",
    "Accidents",
    "Orders",
]
CATEGORIES = {
    "month": ["January", "February", "March", "April", "May", "June", "July", "August"],
    "city": ["Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi", "Sydney", "Toronto"],
    "product": ["Books", "Shoes", "Phones", "Toys", "Chairs", "Lamps", "Bikes", "Games"],
    "year": [str(year) for year in range(2015, 2023)],
}
CHART_QUESTIONS = [
    "Describe this chart in detail.",
    "What does this chart show? Which value is the highest?",
    "List the values in this chart, and compare them.",
    "Summarise the chart for a report.",
]
PAGE_QUESTIONS = [
    "Transcribe the text on this page.",
    "What does this page say?",
    "Summarise this page.",
    "Describe this document in detail.",
]
HEADINGS = ["Annual report", "Meeting notes", "Travel diary", "Field study", "Local news", "Notice"]
# A sentence takes one phrase from each of these.
PHRASES = [
    ["On Monday", "Last winter", "After the storm", "In the morning", "This year", "Once again"],
    ["the committee", "a young farmer", "our team", "the museum", "the mayor", "an old sailor"],
    ["repaired", "visited", "sold", "measured", "painted", "ordered", "lost", "counted"],
    ["two", "five", "twelve", "forty", "several", "many", "the last", "all the"],
    ["bridges", "paintings", "boats", "windows", "machines", "gardens", "letters", "tables"],
    ["near the river", "in the old town", "for the school", "without help", "before the fair"],
]


class Subject(NamedTuple):
    """A picture, what it shows as text, and a question about it with a true answer."""

    picture: Image.Image
    as_text: str
    question: str
    answer: str


def chart(rng: random.Random, size: tuple[int, int]) -> Subject:
    """Draw a bar, line or pie chart of three to six values."""
    width, height = size
    picture = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(picture)
    write = partial(draw.text, fill="black", font=ImageFont.load_default(height / 26), anchor="mm")
    kind = rng.choice(["bar", "line", "pie"])
    category = rng.choice(list(CATEGORIES))
    count = rng.randint(3, 6)
    first = rng.randint(0, len(COLOURS) - count)
    labels = CATEGORIES[category][first : first + count]
    values = rng.sample(range(10, 100), count)
    colours = rng.sample(COLOURS, count)
    title = f"{rng.choice(MEASURES)} by {category}"
    write((width / 2, 0.06 * height), title, font=ImageFont.load_default(height / 16))

    step = 0.9 * width / count
    points = [
        (0.05 * width + (index + 0.5) * step, height * (0.88 - 0.007 * value))
        for index, value in enumerate(values)
    ]
    if kind == "line":
        draw.line(points, "black", max(1, height // 150))
    angle = 0.0
    for index, (x, y) in enumerate(points):
        if kind == "pie":
            box = [fraction * min(size) for fraction in (0.08, 0.2, 0.72, 0.84)]
            sweep = 360 * values[index] / sum(values)
            draw.pieslice(box, angle, angle + sweep, colours[index])
            angle += sweep
            legend = f"{labels[index]}: {values[index]}"
            write((0.82 * width, height * (0.25 + 0.1 * index)), legend, fill=colours[index])
            continue
        if kind == "bar":
            draw.rectangle([x - step / 3, y, x + step / 3, 0.88 * height], colours[index])
        else:
            draw.circle((x, y), height / 50, colours[index])
        write((x, y - 0.045 * height), str(values[index]))
        write((x, 0.93 * height), labels[index])

    listed = ", ".join(f"{label}: {value}" for label, value in zip(labels, values, strict=True))
    answer = (
        f"This is a {kind} chart with {count} values. Their colours are {', '.join(colours)}. "
        f"The highest is the {colours[values.index(max(values))]} one, and the lowest is the "
        f"{colours[values.index(min(values))]} one. Its title is {title}."
    )
    as_text = f'A {kind} chart with the title "{title}" has these values. {listed}.'
    return Subject(picture, as_text, rng.choice(CHART_QUESTIONS), answer)


def page(rng: random.Random, size: tuple[int, int]) -> Subject:
    """Draw a heading and two to five sentences."""
    width, height = size
    picture = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(picture)
    heading = rng.choice(HEADINGS)
    count = rng.randint(2, 5)
    body = " ".join(" ".join(map(rng.choice, PHRASES)) + "." for _ in range(count))
    left = 0.06 * width
    draw.text((left, 0.06 * height), heading, "black", ImageFont.load_default(width / 16))
    lines = textwrap.fill(body, 50)
    font = ImageFont.load_default(width / 30)
    draw.multiline_text((left, 0.22 * height), lines, "black", font, spacing=width / 90)
    answer = f"This is a page of {count} sentences under the heading {heading}. It says: {body}"
    return Subject(picture, f"{heading}\n\n{body}", rng.choice(PAGE_QUESTIONS), answer)


def subject(number: int, size: tuple[int, int]) -> Subject:
    """Return the subject with this number, which is always the same."""
    return (chart if number % 2 else page)(random.Random(number), size)


def _write_picture(folder: Path, longest_side: int, number: int) -> tuple[str, str]:
    """Save a picture, and return the lines of JSON that ask about it and about its text."""
    height = longest_side * random.Random(-number).choice([5, 6, 7]) // 8
    picture, as_text, question, answer = subject(number, (longest_side, height))
    path = f"pictures/{number}.png"
    picture.save(folder / path, compress_level=1)

    def line(content: Any) -> str:
        turns = [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": turns}) + "\n"

    parts = [{"type": "image_url", "image_url": {"url": path}}, {"type": "text", "text": question}]
    return line(parts), line(f"{as_text}\n\n{question}")


def write_data(folder: Path, count: int, held_out: int, longest_side: int) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    write_picture = partial(_write_picture, folder, longest_side)
    with ProcessPoolExecutor() as pool:
        lines = list(pool.map(write_picture, range(count + held_out), chunksize=16))
    with_images, as_text = zip(*lines, strict=True)
    (folder / "images.jsonl").write_text("".join(with_images[:count]))
    (folder / "text.jsonl").write_text("".join(as_text[:count]))
    (folder / "held-out.jsonl").write_text("".join(with_images[count:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--held-out", type=int, default=256)
    parser.add_argument("--longest-side", type=int, default=768, help="in pixels")
    args = parser.parse_args()
    write_data(args.folder, args.count, args.held_out, args.longest_side)


if __name__ == "__main__":
    main()
