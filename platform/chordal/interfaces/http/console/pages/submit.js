// A new task.

import { Action, post, Query } from "../api.js";
import { h } from "../dom.js";
import { fileField, upload } from "../files.js";
import { inputFields, inputOf, limitFields, limitsOf } from "../inputs.js";
import { bound, form, heading, href, labelled, loaded, problem, select } from "../widgets.js";

const newName = () => `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;

export function submitPage({ holder, query, drafts }) {
  const [agents, action] = [new Query(), new Action()];
  if (!drafts.has("new")) drafts.set("new", { inputs: new Map(), files: [] });
  const draft = Object.assign(drafts.get("new"), query);

  /** What was typed for an agent's input stays while another agent is chosen. */
  function typed() {
    if (!draft.inputs.has(draft.agent)) draft.inputs.set(draft.agent, Object.create(null));
    return draft.inputs.get(draft.agent);
  }

  const submit = (schema) =>
    action.run("Submitting…", async () => {
      const named = Object.fromEntries(["tenant", "user", "model"].map((name) => [name, draft[name]?.trim() || null]));
      const { id } = await post("tasks", {
        ...named,
        agent: draft.agent === "default" ? null : draft.agent,
        prompt: draft.prompt || null,
        input: schema && inputOf(schema, typed()),
        files: await upload(draft, named),
        conversation: draft.conversation?.trim() || newName(), // So that it can be replied to.
        limits: limitsOf(draft),
        stream: true,
      });
      Object.assign(draft, { prompt: "", inputs: new Map(), files: [] });
      location.hash = href(["tasks", id]);
    });

  const text = (name, label, placeholder) => labelled(label, h("input", { placeholder, maxlength: 255, ...bound(draft, name) }));

  return () => [
    heading("New task"),
    loaded(agents.read("agents?built_in=true"), (known) => {
      const names = known.map(({ name }) => name).filter((name) => name !== "auto");
      draft.agent ??= names.includes("default") ? "default" : names[0];
      const { description, input_schema: schema } = known.find(({ name }) => name === draft.agent) ?? {};
      const mayRoute = known.length > names.length && names.filter((name) => name !== "default").length > 1;
      return form("card.form.message", () => submit(schema),
        labelled("Agent", select(bound(draft, "agent"), [...names, ...(mayRoute ? [["auto", "auto: the one that fits best"]] : [])]), description),
        schema && h("fieldset", { key: draft.agent }, h("legend", {}, "Input"), h("div.columns", {}, inputFields(schema, typed()))),
        labelled(schema ? "Prompt (optional)" : "Prompt", h("textarea.prose", { rows: schema ? 2 : 5, required: !schema, ...bound(draft, "prompt") })),
        h("div.columns", {}, !holder.tenant && text("tenant", "Tenant", "None"), !holder.user && text("user", "User", "None"), text("conversation", "Conversation", "A new one")),
        h("details", {}, h("summary", {}, "Model and limits"), h("div.columns", {}, text("model", "Model", "The agent's"), limitFields(draft))),
        problem(action),
        h("div.actions", {}, fileField(draft), h("button.primary.aside", { disabled: Boolean(action.busy) }, action.busy ?? "Submit")));
    }),
  ];
}
