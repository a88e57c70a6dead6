"""Images and texts whose meaning the real models recognize."""

from PIL import Image, ImageDraw

SHAPES = {"a red circle": ("red", 64), "a blue square": ("blue", 4), "a green triangle": ("green", 3)}
TEXTS = [
    "Owls hunt at night, and sleep in hollow trees.",
    "Refunds are paid to the original card within ten days of our receiving the returned item.",
    "The ferry to the island leaves twice a day. " * 9,
    "Bread needs flour, water and yeast.",
]


def draw_shape(color, side_count, size=256):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).regular_polygon((size / 2, size / 2, size * 0.4), side_count, fill=color)
    return image


DRAWINGS = [draw_shape(color, side_count) for color, side_count in SHAPES.values()]
