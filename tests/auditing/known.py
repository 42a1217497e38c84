"""Pictures of one square on black, and models whose answers follow from where it is."""

import torch
from torchvision.transforms.functional import to_pil_image


def squares(count, side=96):
    """Each square is 13 px wide, with its centre on an even column, in one of three colours."""
    images = torch.zeros(count, 3, side, side)
    for index, image in enumerate(images):
        top, left = side // 2 - 8 + index % 5, side // 2 - 10 + 2 * (index % 4)
        image[index % 3, top : top + 13, left : left + 13] = 1
    return images


def save(images, folder, names):
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / name)
    return folder


def centres(x):
    """(B, 2) as x and y, in pixel indices."""
    mass = x.sum(1)
    profiles = mass.sum(1), mass.sum(2)
    return torch.stack([p @ torch.arange(float(p.shape[1])) / p.sum(1) for p in profiles], 1)


def phase(x):
    return centres(x)[:, 0].round().long() % 2


def colour_classifier(x):
    return x.sum((2, 3))


def phase_classifier(x):
    return torch.nn.functional.one_hot(phase(x), 2).float()


def boxes_at(places, scores):
    corners = torch.cat([places - 6, places + 7], 1)
    return [
        dict(boxes=box[None], scores=score[None], labels=torch.tensor([1]))
        for box, score in zip(corners, scores, strict=True)
    ]


def steady_detector(x):
    return boxes_at(centres(x), torch.full((len(x),), 0.9))


def phase_detector(x):
    """On an odd phase its box is 3 px off, which is an IoU of 10/16, and its score 0.2 lower."""
    odd = phase(x).float()
    return boxes_at(centres(x) + odd[:, None] * torch.tensor([3.0, 0]), 0.9 - 0.2 * odd)


def steady_segmenter(x):
    return (x.sum(1) > 0.3).long()


def phase_segmenter(x):
    return phase(x)[:, None, None].expand(-1, *x.shape[2:])
