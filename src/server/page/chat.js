// Whatever the server sends reaches the document through textContent or append, and so is never markup.
const element = (id) => document.getElementById(id);

let key = "";
let messages = [];
let reply = null; // the AbortController of the reply under way

function add(parent, tag, className, text = "") {
  const child = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(child);
  return child;
}

function askForKey(needed) {
  element("unlock").hidden = !needed;
  element("compose").hidden = needed;
  element(needed ? "key" : "message").focus();
}

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    askForKey(true);
    throw new Error(key ? "The server refused that key." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? body.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function connect() {
  try {
    element("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    element("notice").textContent = "";
    askForKey(false);
  } catch (error) {
    element("notice").textContent = error.message;
    if (error.status === 503) setTimeout(connect, 1000);
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// The rate runs from the first tokens, which leaves out the time that the prompt took.
function meter() {
  const sent = performance.now();
  let first = null;
  return (usage) => {
    const now = performance.now();
    first ??= { time: now, tokens: usage.completion_tokens };
    const later = usage.completion_tokens - first.tokens;
    return [
      later > 0 && now > first.time && `${((1000 * later) / (now - first.time)).toFixed(1)} tokens/s`,
      `${usage.completion_tokens} tokens`,
      `first after ${Math.round(first.time - sent)} ms`,
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
    ].filter(Boolean).join(" · ");
  };
}

async function streamReply(conversation, [reasoning, content, figures], signal) {
  const describe = meter();
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages: conversation, stream: true, stream_options: options });
  const turns = element("turns");
  for await (const chunk of chunks(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    const choice = chunk.choices[0];
    if (choice?.delta.reasoning_content) reasoning.append(choice.delta.reasoning_content);
    if (choice?.delta.content) content.append(choice.delta.content);
    if (choice?.finish_reason === "length") element("notice").textContent = "The context is full.";
    if (chunk.usage?.completion_tokens) figures.textContent = describe(chunk.usage);
    if (following) turns.scrollTop = turns.scrollHeight;
  }
}

function setReply(controller) {
  reply = controller;
  element("send").hidden = reply !== null;
  element("stop").hidden = reply === null;
  element("turns").ariaBusy = reply !== null;
}

async function send() {
  const text = element("message").value;
  if (reply || !text.trim()) return;
  element("message").value = element("notice").textContent = "";
  // New chat replaces `messages`, and this reply must not join the new ones.
  const conversation = messages;
  conversation.push({ role: "user", content: text });
  const question = add(element("turns"), "article", "user", text);
  const answer = add(element("turns"), "article", "assistant");
  const parts = ["reasoning", "content", "figures"].map((name) => add(answer, "div", name));
  answer.scrollIntoView();
  setReply(new AbortController());
  try {
    await streamReply(conversation, parts, reply.signal);
  } catch (error) {
    if (!reply.signal.aborted) element("notice").textContent = error.message;
  }
  setReply(null);
  if (answer.textContent) {
    conversation.push({ role: "assistant", content: parts[1].textContent });
    return;
  }
  // Nothing came, so the message goes back to be sent again.
  conversation.pop();
  question.remove();
  answer.remove();
  if (conversation === messages) element("message").value ||= text;
}

element("compose").onsubmit = (event) => {
  event.preventDefault();
  element("message").focus();
  send();
};
element("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  element("key").value = "";
  connect();
};
element("stop").onclick = () => reply?.abort();
element("clear").onclick = () => {
  reply?.abort();
  messages = [];
  element("turns").replaceChildren();
  element("notice").textContent = "";
  element("message").focus();
};
connect();
