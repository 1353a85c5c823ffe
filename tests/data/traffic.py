"""Traffic of the kinds that defeat a simple split. Each question has a mark such as `Q7?`."""

import re
from datetime import UTC, datetime, timedelta
from hashlib import md5
from uuid import UUID

from tests.data import kit

WORDS = [f"{a}{b}{c}" for a in "bdfgk" for b in "aeiou" for c in "lmnprstv"]


def system(text):
    return [{"role": "system", "content": text}]


def logged(messages, reply="Done."):
    choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
    return {"request": {"messages": messages}, "response": {"choices": [choice]}}


def log_of(*questions, before=(), window=None):
    """A request for each turn, which repeats the turns so far, or the last `window` of them."""
    for count in range(1, len(questions) + 1):
        asked = questions[max(0, count - (window or count)) : count]
        turns = kit.talk(*(text for question in asked for text in (question, "Done.")))
        yield logged([*before, *turns[:-1]])


def timestamped(n):
    return [*system(f"Time: 2026-01-31 10:{n // 60:02}:{n % 60:02}"), *kit.talk(f"Q{n % 40}?")]


def hexadecimal(n):
    return md5(str(n).encode()).hexdigest()


def stamped(form, count=120):
    """Each question several times, in a turn that `form` fills with the request's time and ids."""
    records = []
    for n in range(count):
        time = datetime(2026, 1, 31, tzinfo=UTC) + timedelta(hours=31 * n, seconds=67 * n)
        turn = form.format(question=f"Q{n % 40}?", time=time, id=UUID(hexadecimal(n)), n=n)
        records.append(kit.talk(turn))
    return records


def in_chinese(n):
    return f"Q{n}?2026年{''.join(chr(0x4E00 + 8 * n + i) for i in range(8))}"


def templated(messages):
    turns = "".join(f"<|im_start|>{x['role']}\n{x['content']}<|im_end|>\n" for x in messages)
    return f"{turns}<|im_start|>assistant\n"


def as_tokens(messages):
    prompt, reply = kit.chat().encode(templated(messages), "Done.<|im_end|>")
    return {"input_ids": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply)}


def agent(n):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [{"role": "user", "content": "<environment>"}, *kit.talk(f"Q{n}?")]
    for _ in range(3):
        yield logged(messages)
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages = [*messages, called, {"role": "tool", "tool_call_id": "1", "content": "ok"}]


def agent_log(task, turn_count, thinks=False, calls=True):
    """A request for each turn. The client sends each reply back without its reasoning."""
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    messages = [*system(" ".join(WORDS[:20])), *kit.talk(f"Q{task}?")]
    for turn in range(turn_count):
        reply = {"role": "assistant", "content": f"Step {turn} of {task}."}
        result = {"role": "user", "content": f"{task}, {turn}: {' '.join(WORDS[turn : turn + 12])}"}
        if calls:
            function = {"name": "look", "arguments": f'{{"page": {turn}}}'}
            reply["tool_calls"] = [{"id": str(turn), "type": "function", "function": function}]
            result |= {"role": "tool", "tool_call_id": str(turn)}
        message = reply | {"reasoning_content": "Let me see."} if thinks else reply
        yield {
            "request": {"messages": messages, "tools": tools if calls else None},
            "response": {"choices": [{"message": message, "finish_reason": "stop"}]},
        }
        messages = [*messages, reply, result]


def as_pairs(log):
    """A log's requests with their replies as plain text, which makes every reply a trained one."""
    return [
        x["request"] | {"completion": x["response"]["choices"][0]["message"]["content"]}
        for x in log
    ]


def examples(app):
    return kit.talk(f"First of {app}", "One.", f"Second of {app}", "Two.")


def document(n):
    return f"Q{n}? {' '.join(WORDS[5 * n : 5 * n + 5])}"


def for_each_question(records_of):
    return [record for n in range(40) for record in records_of(n)]


# Each has the 40 conversations Q0 to Q39, all of one size.
KINDS = {
    "timestamps": lambda: [logged(timestamped(n)) for n in range(400)],
    "timestamps in tokens": lambda: [as_tokens(timestamped(n)) for n in range(120)],
    "timestamps in templated text": lambda: [
        {"text": f"{templated(timestamped(n))}Done.<|im_end|>"} for n in range(120)
    ],
    "timestamps in a first message": lambda: [
        logged([*kit.talk(f"It is 10:{n:03}"), *kit.talk(f"Q{n % 40}?")]) for n in range(160)
    ],
    "times in the user's turn": lambda: [*map(logged, stamped("[{time}] {question}"))],
    "times in words": lambda: [*map(logged, stamped("{time:%A, %B %d, %Y %I:%M %p}\n{question}"))],
    "dates in a sentence": lambda: [*map(logged, stamped("Today is {time:%F}. {question}"))],
    "ids in the user's turn": lambda: [
        *map(logged, stamped("Request #{n}: {question} (trace {id})"))
    ],
    "ids in JSON": lambda: [*map(logged, stamped('{{"id":"{id.hex}","ask":"{question}"}}'))],
    "ids in tokens": lambda: [*map(as_tokens, stamped("{question}\nrequest_id={n}"))],
    "times in a message after the question": lambda: [
        logged([*kit.talk(f"Q{n % 40}?"), *turn])
        for n, turn in enumerate(stamped("Sent at {time}"))
    ],
    "times in a shared opening": lambda: [
        {"messages": [*turn, *kit.talk("", "Yes.", f"Q{n % 40}?", "Done.")[1:]]}
        for n, turn in enumerate(stamped("Be a tutor. It is {time}."))
    ],
    "documents without spaces": lambda: [
        logged([*system(in_chinese(n)), *kit.talk(("总结", "翻译")[n % 2])]) for n in range(40)
    ],
    "users' names": lambda: [
        logged([*system(f"The user is {WORDS[n]}."), *kit.talk(f"Q{n % 40}?")]) for n in range(200)
    ],
    "case and spacing": lambda: for_each_question(
        lambda n: [logged(kit.talk(text)) for text in (f"Why Q{n}?", f" WHY\n q{n}? ")]
    ),
    "messages and tokens": lambda: for_each_question(
        lambda n: [logged(kit.talk(f"Q{n}?")), as_tokens(timestamped(n))]
    ),
    "two apps": lambda: for_each_question(
        lambda n: [logged([*examples(app), *kit.talk(f"Q{n}?")]) for app in "ab"]
    ),
    "trained examples": lambda: [
        {"messages": [*examples(n % 2), *kit.talk(f"Q{n}?", "Done.")]} for n in range(40)
    ],
    "a greeting": lambda: [
        {"messages": kit.talk("Hi", "Hello.", f"Q{n}?", "Done.")} for n in range(40)
    ],
    "stock follow-ups": lambda: for_each_question(
        lambda n: log_of(f"Q{n}?", "continue", "yes", "continue")
    ),
    "only the follow-ups": lambda: [
        logged(kit.talk(f"Q{n}?", "Done.", "continue")) for n in range(40)
    ],
    "a sliding window": lambda: for_each_question(
        lambda n: log_of(*(f"Q{n}? Part {part}" for part in range(7)), window=4)
    ),
    "an agent": lambda: for_each_question(agent),
    "documents in the system prompt": lambda: [
        logged([*system(document(n)), *kit.talk(("Summarise.", "Translate.")[n % 2])])
        for n in range(40)
    ],
    "an instruction after the question": lambda: [
        logged([*kit.talk(f"Q{n}?"), *kit.talk("Be brief.")]) for n in range(40)
    ],
    "texts with one header": lambda: [
        {"text": f"{' '.join(WORDS[:20])} Q{n}? {' '.join(WORDS[:30])}"} for n in range(40)
    ],
}


def marks(token_lists):
    """The numbers of the questions in these prompts or samples."""
    texts = (kit.target()[0].decode(list(ids)) for ids in token_lists)
    return {int(number) for text in texts for number in re.findall(r"(?i)\bq(\d+)\?", text)}


def sides(corpus):
    """The questions that are held out, and those that are trained."""
    return marks(x.ids for x in corpus.held_out()), marks(x.ids for x in corpus.samples(None))
