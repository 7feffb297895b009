import numpy as np

from fsod.media.visualization import draw_boxes


def test_captions_do_not_cover_small_objects():
    boxes = np.array([(x, y, x + 6, y + 6) for x in range(20, 200, 14) for y in range(20, 200, 14)])
    image = draw_boxes(
        np.zeros((220, 220, 3), np.uint8), boxes / 220, [0] * len(boxes), ["pore"], np.full(len(boxes), 0.9)
    )
    pixels = np.asarray(image)
    assert pixels.any()
    assert not any(pixels[top + 1 : bottom - 1, left + 1 : right - 1].any() for left, top, right, bottom in boxes)
