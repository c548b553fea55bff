for (const gallery of document.querySelectorAll(".gallery")) {
  const buttons = gallery.querySelectorAll(".tabs button");
  const pages = gallery.querySelectorAll(".page");
  buttons.forEach((button, chosen) => {
    button.onclick = () => pages.forEach((page, i) => {
      page.hidden = i !== chosen;
      buttons[i].setAttribute("aria-pressed", i === chosen);
    });
  });
}

(async () => {
  for (const plot of document.querySelectorAll(".plot")) {
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
    await Plotly.newPlot(plot, data, layout, { displayModeBar: false, responsive: true });
    await new Promise((resolve) => setTimeout(resolve)); // lets the page paint between charts
  }
  document.body.dataset.drawn = "true";
})();
