// The one-click examples, written for the default model.

const ask = (content) => [{ role: "user", content }];
const using = (name, args) => [{ name, args }];

export const PRESETS = {
  "Rank labels": {
    prompt: "Review: I loved it.\nSentiment:",
    candidates: ["positive", "negative", "neutral", "mixed"],
  },
  "Continue a text": { prompt: "The best thing about autumn is", beam_width: 4, max_tokens: 8 },
  "Pick from a catalog": {
    prompt: "The Golden Gate Bridge is in",
    beam_width: 4,
    length_penalty: 0,
    logits_processors: using("catalog", {
      entries: ["Los Angeles", "New Orleans", "New York", "San Diego", "San Francisco", "San Jose"],
      end: "none",
    }),
  },
  "Match a regex": {
    prompt: "Apollo 11 landed on the Moon on",
    beam_width: 4,
    length_penalty: 0,
    renormalize: true,
    logits_processors: using("regex", { pattern: " [A-Z][a-z]+ \\d{1,2}, \\d{4}" }),
  },
  "Require words": {
    prompt: "For breakfast, I like",
    beam_width: 8,
    max_tokens: 10,
    logits_processors: using("require", { phrases: ["coffee", "honey"] }),
  },
  "Extract JSON": {
    messages: ask(
      "Ada Lovelace was born in London in 1815. Give her city and year of birth as JSON.",
    ),
    beam_width: 4,
    length_penalty: 0,
    logits_processors: using("json_schema", {
      schema: {
        properties: { city: { type: "string" }, year: { type: "integer" } },
        required: ["city", "year"],
        additionalProperties: false,
        type: "object",
      },
    }),
  },
  "Search wide": { prompt: "The secret of a good soup is", beam_width: 64, max_tokens: 6 },
};
