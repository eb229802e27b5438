"""Write the tutorial's data: requests for a restaurant table, each with its booking as JSON.

    python examples/bookings/make_data.py

The requests are put together from the phrases below, so the data is synthetic. No booking is in two files.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

SYSTEM = "Write the booking as JSON with the keys guests, day (mon to sun), time (24 hours, HH:MM) and outside."
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
OUTSIDE = {True: ["on the terrace", "in the garden", "outdoors"], False: ["indoors", "by the bar", "not outside"]}
REQUESTS = [
    "A table for {guests} on {day} at {time}, {seat}, please.",
    "Could you seat {guests} {seat}? We would come at {time} on {day}.",
    "{day}, {time}, {guests}, {seat}.",
    "I'd like to book {day} at {time} for {guests}. We want to sit {seat}.",
]
SIZES = {"train": 320, "test": 64, "pairs": 160, "prompts": 64}


def make_example(draw: random.Random, guests: int, day: str, hour: int, minute: int, outside: bool) -> dict[str, Any]:
    party = draw.choice([f"{guests} people", NUMBERS[guests], f"me and {NUMBERS[guests - 1]} friends"])
    spoken = {0: f"{NUMBERS[hour]} o'clock", 15: f"a quarter past {NUMBERS[hour]}", 30: f"half past {NUMBERS[hour]}"}
    time = draw.choice([spoken.get(minute, f"a quarter to {NUMBERS[hour + 1]}"), f"{hour}:{minute:02} pm"])
    request = draw.choice(REQUESTS).format(guests=party, day=day, time=time, seat=draw.choice(OUTSIDE[outside]))
    booking = {"guests": guests, "day": day[:3].lower(), "time": f"{hour + 12}:{minute:02}", "outside": outside}
    return {"request": request, "booking": booking}


def as_row(draw: random.Random, name: str, request: str, booking: dict[str, Any]) -> dict[str, Any]:
    """Return a conversation, or for DPO a prompt with its right booking and one that has a typical mistake."""
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request}]
    answer = {"role": "assistant", "content": json.dumps(booking)}
    if name != "pairs":
        return {"messages": [*prompt, answer]}
    an_hour_late = f"{int(booking['time'][:2]) + 1}{booking['time'][2:]}"
    mistake = draw.choice(
        [{"guests": booking["guests"] - 1}, {"time": an_hour_late}, {"outside": not booking["outside"]}]
    )
    return {"prompt": prompt, "chosen": [answer], "rejected": [answer | {"content": json.dumps(booking | mistake)}]}


def main() -> None:
    draw = random.Random(0)
    bookings = list(itertools.product(range(3, 10), DAYS, range(5, 10), (0, 15, 30, 45), (True, False)))
    unused = iter(draw.sample(bookings, sum(SIZES.values())))
    for name, size in SIZES.items():
        rows = [as_row(draw, name, **make_example(draw, *booking)) for booking in itertools.islice(unused, size)]
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
