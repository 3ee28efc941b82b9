"""The best German translations of a sentence, freely and then with a glossary's terms."""

from hornbeam.engine import Engine, Params

SENTENCE = "The company wants to buy new cars for its employees."
# Every translation must hold each term. A list gives alternatives, of which one is enough.
TERMS = ["Firma", ["Wagen", "Fahrzeuge"]]


def main() -> None:
    print(SENTENCE)
    searches = {
        "Free": [],
        f"With {TERMS}": [{"name": "require", "args": {"phrases": TERMS}}],
    }
    with Engine("google-t5/t5-small") as engine:
        for title, processors in searches.items():
            params = Params(beam_width=16, n=3, max_tokens=32, logits_processors=processors)
            result = engine.generate_sync(f"translate English to German: {SENTENCE}", params)
            print(f"\n{title}:")
            for output in result.outputs:
                print(f"{output.score:7.3f}  {output.text}")


if __name__ == "__main__":
    main()
