// Runs the scene's agent in the Vercel AI SDK, with its default settings, and prints what happened.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, prompt] = process.argv.slice(-2);
const baseURL = `${url}/v1`;
const place = z.object({ city: z.string() });
const models = {
  openai: createOpenAI({ baseURL })("m"),
  chat: createOpenAI({ baseURL }).chat("m"),
  compatible: createOpenAICompatible({ baseURL, name: "ssmrt" })("m"),
  anthropic: createAnthropic({ baseURL })("m"),
};

const outcomes = {};
for (const [name, model] of Object.entries(models)) {
  for (const [way, run] of [[name, generateText], [`${name}, streamed`, streamText]]) {
    const cities = [];
    const execute = ({ city }) => cities.push(city) && `sunny in ${city}`;
    const tools = { get_weather: tool({ description: "The weather.", inputSchema: place, execute }) };
    const onError = ({ error }) => {
      console.error(error);
      process.exit(1);
    };
    const result = await run({ model, prompt, tools, stopWhen: stepCountIs(3), onError });
    const text = await result.text;
    outcomes[way] = [cities.sort(), text];
  }
  const output = Output.object({ schema: place });
  outcomes[`${name}, typed`] = (await generateText({ model, prompt: "Name a city", output })).output;
}
console.log(JSON.stringify(outcomes));
