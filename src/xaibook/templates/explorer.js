// Jupyter and the book run a cell's script in different ways, so it looks for any figure not yet started.
document.querySelectorAll(".xb-explorer:not([data-started])").forEach(async (root) => {
  root.dataset.started = "";
  const content = JSON.parse(root.dataset.content);
  const [method, fill, slider, canvas, chart, output] = root.querySelectorAll("select, input, canvas, svg, output");
  const context = canvas.getContext("2d", { willReadFrequently: true });

  async function pixels(address) {
    const picture = Object.assign(new Image(), { src: address });
    await picture.decode();
    Object.assign(canvas, { width: picture.width, height: picture.height });
    context.drawImage(picture, 0, 0);
    return context.getImageData(0, 0, picture.width, picture.height).data;
  }
  const image = await pixels(content.image);
  const fills = await Promise.all(content.fills.map(pixels));
  const stepsOf = await Promise.all(content.methods.map((map) => pixels(map.steps)));

  const steps = Number(slider.max);
  const highest = Math.max(...content.methods.flatMap((map) => map.curves.flat()));
  const top = Math.max(Math.ceil(highest * 10), 1) / 10;
  const x = (step) => 50 + (275 * step) / steps;
  const y = (probability) => 205 - (195 * probability) / top;
  const points = (curve) => curve.map((value, step) => `${x(step)},${y(value)}`).join(" ");
  const ticks = (share) => `
    <text x="${x(share * steps)}" y="221" text-anchor="middle">${100 * share}%</text>
    <text x="44" y="${y(share * top) + 4}" text-anchor="end">${(share * top).toFixed(2)}</text>`;
  const axes = `<path d="M50 10V205H325" fill="none" stroke="currentColor"/>${[0, 0.5, 1].map(ticks).join("")}
    <text x="187" y="243" text-anchor="middle">Pixels removed</text>
    <text transform="translate(11 108) rotate(-90)" text-anchor="middle">Probability (lower is better)</text>`;

  function draw() {
    const step = Number(slider.value);
    const [order, background] = [stepsOf[method.selectedIndex], fills[fill.selectedIndex]];
    // An index's lowest two bits choose the colour, and the rest the pixel.
    const shown = image.map((value, index) => (order[index & ~3] < step ? background[index] : value));
    context.putImageData(new ImageData(shown, canvas.width), 0, 0);

    const { colour, curves } = content.methods[method.selectedIndex];
    const curve = curves[fill.selectedIndex];
    const others = content.methods.map(
      (map) => `<polyline points="${points(map.curves[fill.selectedIndex])}" fill="none" stroke="#999"
        opacity="0.6" stroke-dasharray="${map.control ? "3 3" : "none"}"/>`,
    );
    chart.innerHTML = `${axes}${others.join("")}
      <polygon points="${x(0)},${y(0)} ${points(curve)} ${x(steps)},${y(0)}" fill="${colour}" opacity="0.25"/>
      <polyline points="${points(curve)}" fill="none" stroke="${colour}" stroke-width="2.5"/>
      <circle cx="${x(step)}" cy="${y(curve[step])}" r="5" fill="${colour}" stroke="currentColor"/>`;
    const area = (curve.reduce((sum, value) => sum + value) - (curve[0] + curve[steps]) / 2) / steps;
    output.textContent =
      `With ${Math.round((100 * step) / steps)}% removed, the probability is ${curve[step].toFixed(3)}. ` +
      `The shaded area is ${area.toFixed(3)}. Thin lines are the other maps, dashed for controls.`;
  }
  root.addEventListener("input", draw);
  draw();
});
