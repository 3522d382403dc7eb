// The list of models, and the view that suits the chosen one.

let models = [];

const chosenModel = () => models[$("model").selectedIndex];

async function describe(card, tasks) {
  if (card.generates) return card;
  const task = tasks.find(({ model }) => model === card.id);
  if (task) return { ...card, task, modality: task.input !== "text" && task.routes.length ? task.input : null };
  const metadata = await get(`v2/models/${encodeURIComponent(card.id)}`);
  return { ...card, metadata, modality: modalityOf(metadata) };
}

async function listModels() {
  try {
    const { data: cards } = await get("v1/models");
    const tasks = await get("ssmrt/tasks").catch(() => []);
    models = await Promise.all(cards.map((card) => describe(card, tasks)));
    fill($("model"), models.map(({ id }) => new Option(id, id)));
    $("model").selectedIndex = Math.max(models.findIndex((model) => model.generates || model.modality), 0);
    $("model").hidden = false;
    showModel();
  } catch (error) {
    complain(error.message);
  }
}

function showModel() {
  const model = chosenModel();
  for (const id of ["sidebar", "transcript", "ask", "clear"]) $(id).hidden = !model.generates;
  $("files").hidden = !model.modality;
  $("unusable").hidden = Boolean(model.generates || model.modality);
  const routes = model.task?.routes.join(" and ") || `/v2/models/${model.id}/infer`;
  $("unusable").textContent = `This page has no view for this model. It answers at ${routes}.`;
  $("mode").options[0].disabled = !model.chat;
  $("mode").value = model.chat ? "chat" : "text";
  clearChat();
  clearFile();
  if (model.modality) offerFile(model);
  if (model.generates) $("prompt").focus();
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  listModels();
});
$("model").addEventListener("change", showModel);
$("options").open = matchMedia("(min-width: 46rem)").matches;
listModels();
