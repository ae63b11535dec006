//! Queries and successes over time, with a column for each contender.
//!
//! The charts have no background, and colours that read on both white and black.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::sim::Millis;
use crate::{Incident, Outcome};

const INK: RGBColor = RGBColor(0x73, 0x7d, 0x8a);
const OURS: RGBColor = RGBColor(0xe8, 0x59, 0x0c);
const PEER: RGBColor = RGBColor(0x4f, 0x86, 0xc6);

const SIZE: (u32, u32) = (900, 370);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The time axis, cut into equal intervals.
struct Timeline {
    interval: Millis,
    intervals: usize,
    /// When the backend is at fault, in seconds.
    faults: Vec<(f64, f64)>,
}

impl Timeline {
    fn new(incident: &Incident) -> Self {
        let duration = incident.plan.duration();
        let interval = [10, 200, 500].into_iter().find(|ms| duration / ms <= 50).unwrap_or(1_000);
        let seconds = |time: Millis| time.min(duration) as f64 / 1e3;
        let faults = incident.plan.backend.faults.iter();
        Self {
            interval,
            intervals: duration.div_ceil(interval) as usize,
            faults: faults.map(|f| (seconds(f.during.start), seconds(f.during.end))).collect(),
        }
    }

    fn start_of(&self, interval: usize) -> f64 {
        interval as f64 * self.interval as f64 / 1e3
    }

    /// Events a second, in each interval.
    fn rates(&self, times: impl Iterator<Item = Millis>) -> Vec<f64> {
        let mut rates = vec![0.0; self.intervals];
        for time in times {
            if let Some(rate) = rates.get_mut((time / self.interval) as usize) {
                *rate += 1e3 / self.interval as f64;
            }
        }
        rates
    }
}

/// plotters divides a font's size by 1.24 when it writes SVG.
fn font(pixels: f64, weight: FontStyle) -> TextStyle<'static> {
    FontDesc::new(FontFamily::SansSerif, pixels * 1.24, weight).color(&INK)
}

pub fn of(incident: &Incident, outcomes: &[Outcome]) -> Result<String> {
    let timeline = Timeline::new(incident);
    let queries = outcomes.iter().map(|Outcome { report, .. }| {
        timeline.rates(report.queries.iter().map(|query| query.sent))
    });
    let successes = outcomes.iter().map(|Outcome { report, .. }| {
        let served = report.calls.iter().filter(|call| call.is_served());
        timeline.rates(served.map(|call| call.began))
    });
    let rows: [(_, Vec<_>); 2] = [
        ("Queries sent, a second", queries.collect()),
        ("Calls served, a second, by the time at which they began", successes.collect()),
    ];

    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let (heading, body) = root.split_vertically(32);
        heading.draw_text(incident.title, &font(17.0, FontStyle::Bold), (8, 6))?;
        if !timeline.faults.is_empty() {
            let note = "Shaded: the backend's fault";
            heading.draw_text(note, &font(12.0, FontStyle::Normal), (720, 10))?;
        }
        for (area, (title, series)) in body.split_evenly((2, 1)).iter().zip(rows) {
            let (label, panels) = area.split_vertically(22);
            label.draw_text(title, &font(13.0, FontStyle::Bold), (8, 4))?;
            // The caches share a scale. The last column, with no cache, would often flatten them.
            let caches = &series[..series.len() - 1];
            let highest = caches.iter().flatten().copied().fold(1.0, f64::max);
            let panels = panels.split_evenly((1, outcomes.len()));
            for ((panel, outcome), rates) in panels.iter().zip(outcomes).zip(series) {
                let top = rates.iter().copied().fold(highest, f64::max) * 1.05;
                draw_panel(panel, outcome.contender, &timeline, &rates, top)?;
            }
        }
        root.present()?;
    }
    Ok(svg)
}

fn draw_panel(area: &Area, name: &str, timeline: &Timeline, rates: &[f64], top: f64) -> Result<()> {
    let colour = if name.starts_with("herdless") { OURS } else { PEER };
    area.draw_text(name, &font(12.0, FontStyle::Normal).color(&colour), (42, 2))?;
    let end = timeline.start_of(timeline.intervals);
    let mut plot = ChartBuilder::on(area)
        .margin_top(20)
        .margin_right(12)
        .x_label_area_size(26)
        .y_label_area_size(42)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    plot.configure_mesh()
        .disable_mesh()
        .axis_style(INK)
        .label_style(font(11.0, FontStyle::Normal))
        .x_labels(4)
        .y_labels(4)
        .x_label_formatter(&|seconds| format!("{} s", (seconds * 1e3).round() / 1e3))
        .y_label_formatter(&|rate| format!("{rate:.0}"))
        .draw()?;
    let shade = |&(from, to)| Rectangle::new([(from, 0.0), (to, top)], INK.mix(0.2).filled());
    plot.draw_series(timeline.faults.iter().map(shade))?;
    let steps = rates.iter().enumerate().flat_map(|(interval, rate)| {
        [interval, interval + 1].map(|edge| (timeline.start_of(edge), *rate))
    });
    let outline: Vec<_> = steps.collect();
    let filled = [(0.0, 0.0)].into_iter().chain(outline.clone()).chain([(end, 0.0)]);
    plot.draw_series([Polygon::new(filled.collect::<Vec<_>>(), colour.mix(0.25))])?;
    plot.draw_series(LineSeries::new(outline, colour.stroke_width(2)))?;
    Ok(())
}
