"""An image's tokens and tensors are those of transformers' own processor."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from asyncdflash import Sample
from asyncdflash.data.chat.prompt import first_prompt
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.images.pictures import load_picture, picture_size
from asyncdflash.data.images.processor import ProcessorFault
from asyncdflash.target.image_ids import image_spans, image_token_ids, plain_ids
from asyncdflash.target.image_keys import image_key
from tests.data import kit
from tests.data.image_kit import image_chat, own_processor
from tests.images import asking, encoded, image_part, picture, png
from tests.refusals import refused

STOCK = [
    ("qwen3_vl", "qwen3_vl"),
    ("qwen3_5", "qwen3_5_think"),
    ("gemma4", "gemma4"),
    ("smolvlm", "smolvlm"),
]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("family, template", STOCK)
def test_a_prompt_has_the_ids_and_tensors_of_the_targets_processor(family, template):
    chat = image_chat(family, kit.stock(template))
    processor = own_processor(chat)
    pictures = [picture(0, 40, 24), picture(1, 17, 60), picture(0, 40, 24)]

    def conversation(parts):
        first, second, third = parts
        return [
            {"role": "system", "content": [text("Be brief.")]},
            {"role": "user", "content": [text("This "), first, second, text("\nA"), text("B ")]},
            {"role": "assistant", "content": [text("Two.")], "weight": 0},
            {"role": "user", "content": [third]},
        ]

    sample = Sample.from_messages(conversation([image_part(encoded(p)) for p in pictures]))
    ids = first_prompt(chat, sample)
    rendered = processor.tokenizer.apply_chat_template(
        conversation([{"type": "image"}] * 3), tokenize=False, add_generation_prompt=True
    )
    expected = processor(text=rendered, images=pictures, add_special_tokens=False)
    assert plain_ids(ids, chat.images.token_id).tolist() == list(expected["input_ids"][0])
    keys = [span.key for span in image_spans(ids)]
    assert keys == [image_key(encoded(p)) for p in pictures]

    alone = processor(text=processor.image_token, images=[pictures[1]], return_tensors="pt")
    inputs = chat.images.inputs(keys[1])
    assert "pixel_values" in inputs
    assert all(torch.equal(tensor, alone[name]) for name, tensor in inputs.items())


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "smolvlm"])
def test_every_size_gets_its_own_tokens_though_few_are_processed(family):
    images = image_chat(family).images
    processor = own_processor(image_chat(family))
    rng = random.Random(0)
    for _ in range(60):
        blank = Image.new("RGB", (rng.randint(4, 90), rng.randint(4, 90)))
        expected = processor(text=processor.image_token, images=[blank], add_special_tokens=False)
        ids = plain_ids(images.ids(images.add(encoded(blank))), images.token_id)
        assert ids.tolist() == list(expected["input_ids"][0]), blank.size


def test_image_args_reach_the_processor_and_an_unknown_one_is_refused():
    def tokens(**arguments):
        images = image_chat(image_args=arguments).images
        return len(images.ids(images.add(png(0, 64, 64))))

    assert tokens(min_pixels=64, max_pixels=9 * 64) == 9
    assert tokens(size={"longest_edge": 9 * 64}) == 9
    with refused(setting="data.image_args", cause=ProcessorFault.BAD_ARGUMENT):
        tokens(max_pixel=1)


def test_an_image_that_is_not_resized_gets_the_tokens_of_its_own_size():
    images = image_chat("smolvlm", image_args={"do_resize": False}).images
    for side in (16, 32, 48):  # Resized, all would have four tiles.
        key = images.add(png(0, side, side))
        assert images.layout(key).image_tokens == 4 * images.inputs(key)["pixel_values"].shape[1]


def test_ids_give_back_their_images_even_side_by_side_or_cut():
    first, second = image_key(b"a"), image_key(b"b")
    ids = np.r_[7, image_token_ids(first, 3), image_token_ids(first, 2), 8]
    ids = np.r_[ids, image_token_ids(second, 4)]
    ids[-2] = 9  # A tile's tag.
    spans = [(span.key, span.positions.tolist()) for span in image_spans(ids)]
    assert spans == [(first, [1, 2, 3]), (first, [4, 5]), (second, [7, 8, 10])]
    assert len(image_spans(ids[:8])) == 2
    # Stored runs depend on these.
    assert (first, ids[1:3].tolist()) == ("1807785afee48bb", [1812184109, 1341016251])


@cache
def exchange(chat):
    """A request with an image, and its prompt's ids as a server has them."""
    request = {"messages": [asking("What is on this page?", png())]}
    sample = Sample.from_messages(request["messages"])
    return request, sample, first_prompt(chat, sample)


def logged(request, prompt_ids):
    message = {"role": "assistant", "content": "Noise."}
    response = {"choices": [{"message": message, "finish_reason": "stop"}]}
    return Sample.from_completion(request, response | {"prompt_token_ids": prompt_ids})


def test_a_servers_prompt_ids_are_kept_and_get_their_image():
    chat = image_chat()
    request, _, ids = exchange(chat)
    served = plain_ids(ids, chat.images.token_id).tolist()
    (tokens,) = chat.tokens(logged(request, [20, *served]))
    assert tokens.ids[~tokens.mask].tolist() == [20, *ids]

    first = served.index(chat.images.token_id)
    unexpanded = served[: first + 1] + [i for i in served[first:] if i != chat.images.token_id]
    (tokens,) = chat.tokens(logged(request, unexpanded))
    assert tokens.ids[~tokens.mask].tolist() == ids
    with refused(cause=ImageCause.OTHER_TOKEN_COUNT):
        chat.tokens(logged(request, served[:first] + served[first + 1 :]))


def test_ready_tokens_need_their_images():
    chat = image_chat()
    *_, ids = exchange(chat)
    tokens = [*plain_ids(ids, chat.images.token_id).tolist(), 50, 0], [0] * len(ids) + [1, 1]
    sample = chat.with_checked_images(Sample.from_tokens(*tokens, images=[png()]))
    assert chat.tokens(sample)[0].ids.tolist() == [*ids, 50, 0]
    with refused(cause=ImageCause.TOKENS_WITHOUT_IMAGE):
        chat.with_checked_images(Sample.from_tokens(*tokens))
    with refused(cause=ImageCause.OTHER_TOKEN_COUNT):
        chat.with_checked_images(Sample.from_tokens(*tokens, images=[png(), png()]))


@pytest.mark.parametrize(
    "chat, turn, cause",
    [
        (kit.chat, asking("Hm?", png()), ImageCause.TEXT_ONLY_TARGET),
        (lambda: image_chat(images=False), asking("Hm?", png()), ImageCause.TURNED_OFF),
        (lambda: image_chat(server=True), asking("Hm?", png()), ImageCause.ON_TARGET_SERVER),
        (lambda: image_chat(template=kit.CHATML), asking("Hm?", png()), ImageCause.TEMPLATE_DROPS),
        (image_chat, asking("<|image_pad|>", png()), ImageCause.TOKEN_IN_TEXT),
        (image_chat, asking("Hm?", png(0, 900, 2)), ImageCause.PROCESSOR_REFUSES),
        (image_chat, asking("Hm?", png()[:-200]), ImageCause.DAMAGED),
        (image_chat, asking("Hm?", encoded(picture(), "JPEG")[:-200]), ImageCause.DAMAGED),
        (image_chat, asking("Hm?", encoded(picture(), "EPS")), ImageCause.DAMAGED),
        (image_chat, asking("Hm?", b"P6 9000 9000 255 "), ImageCause.TOO_MANY_PIXELS),
        (image_chat, asking("Hm?", b"P6 90000 90000 255 "), ImageCause.TOO_MANY_PIXELS),
    ],
)
def test_an_image_that_cannot_be_used_has_its_cause(chat, turn, cause):
    with refused(cause=cause):
        first_prompt(chat(), Sample.from_messages([turn]))


def test_a_picture_is_upright_and_on_white():
    def decoded(image, *format, **options):
        content = encoded(image, *format, **options)
        assert picture_size(content) == load_picture(content).size
        assert load_picture(content).mode == "RGB"
        return np.asarray(load_picture(content))

    exif = Image.Exif()
    exif[0x0112] = 6  # It is to be turned clockwise.
    for format in ("PNG", "JPEG", "WEBP", "TIFF"):
        as_stored = decoded(picture(), format)
        assert np.array_equal(decoded(picture(), format, exif=exif), np.rot90(as_stored, -1))

    def color(mode, value, *format, **options):
        return decoded(Image.new(mode, (8, 8), value), *format, **options)[0, 0].tolist()

    assert color("RGBA", (255, 0, 0, 128)) == [255, 127, 127]
    assert color("LA", (0, 0)) == color("P", 0, transparency=0) == [255, 255, 255]
    assert color("L", 9) == [9, 9, 9]
    assert color("CMYK", (255, 0, 0, 0), "TIFF") == [0, 255, 255]
