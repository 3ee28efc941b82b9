"""Reads a message into JSON that is valid under a schema, with the next best readings."""

from hornbeam.engine import Chat, Engine, Params

MESSAGE = "Hi, this is Maria. Could we have a table on Friday? We are 4, or maybe 5."
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "guests": {"type": "integer", "minimum": 1, "maximum": 20},
        "day": {"enum": DAYS},
    },
    "required": ["name", "guests", "day"],
    "additionalProperties": False,
}
SHOTS = [
    {"role": "system", "content": "Turn each booking into JSON."},
    {"role": "user", "content": "Tom here. I need a table for 2 on Monday, please."},
    {"role": "assistant", "content": '{"name": "Tom", "guests": 2, "day": "Monday"}'},
    {"role": "user", "content": "Is Sunday free? We are 7. Thanks, Aiko"},
    {"role": "assistant", "content": '{"name": "Aiko", "guests": 7, "day": "Sunday"}'},
]


def main() -> None:
    chat = Chat([*SHOTS, {"role": "user", "content": MESSAGE}])
    params = Params(
        beam_width=8,
        n=3,
        length_penalty=0,  # A score is then the log-probability of the whole reading.
        logits_processors=[{"name": "json_schema", "args": {"schema": SCHEMA}}],
    )
    with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
        result = engine.generate_sync(chat, params)
    print(MESSAGE)
    for rank, output in enumerate(result.outputs):
        print(f"{output.score:9.2f}  {output.text}", "(proven)" * (rank < result.proven))


if __name__ == "__main__":
    main()
