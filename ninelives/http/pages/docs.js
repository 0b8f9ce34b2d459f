for (const form of document.forms) {
  let running;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    running = new AbortController();
    const { body, parameter } = form.elements;
    const shown = form.querySelector("pre");
    const path = form.dataset.path.replace(/\{\w+\}/, encodeURIComponent(parameter?.value));
    shown.textContent = "Waiting";
    try {
      const reply = await call(path, document.getElementById("key").value, {
        method: form.dataset.method,
        headers: { "Content-Type": "application/json" },
        body: body?.value,
        signal: running.signal,
      });
      shown.textContent = `${reply.status} ${reply.statusText}\n`;
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let part; !(part = await reader.read()).done; ) shown.append(part.value);
    } catch (error) {
      if (error.name !== "AbortError") shown.textContent = String(error);
    }
  });
}
