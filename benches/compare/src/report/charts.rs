//! SVG charts. They have no background, and colours that read on both white and black.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::parts::scale::{CASES, SIZES, sized_row};
use crate::parts::throughput::row;
use crate::roster::{HERDLESS, is_bounded};
use crate::table::{Table, number};

const INK: RGBColor = RGBColor(0x73, 0x7d, 0x8a);
const OURS: RGBColor = RGBColor(0xe8, 0x59, 0x0c);
const PEER: RGBColor = RGBColor(0x7f, 0x9c, 0xbd);

const WIDTH: u32 = 900;
const HEADING_HEIGHT: u32 = 62;
const BAR_PITCH: i32 = 21;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub struct Chart {
    pub title: &'static str,
    pub svg: String,
}

/// A titled group of bars, one for each cache.
struct Panel {
    title: String,
    bars: Vec<(&'static str, f64)>,
}

pub fn draw(part: Part, table: &Table) -> Result<Option<Chart>> {
    let (title, panels, label): (_, Vec<_>, fn(f64) -> String) = match part {
        Part::Throughput => {
            let cases = [
                ("read", 2),
                ("hot-key", 2),
                ("mixed", 2),
                ("overwrite", 2),
                ("churn", 2),
                ("read", 1),
            ];
            let panels = cases.map(|(name, threads)| panel(table, &row(name, threads)));
            ("Throughput in million operations a second (higher is better)", panels.into(), number)
        }
        Part::Latency => {
            let rows = [
                ("writers, read", "reads beside three writers"),
                ("writers, write", "writes beside three writers"),
                ("growth, read", "reads during growth"),
                ("growth, write", "writes during growth"),
            ];
            let panels = rows.map(|(name, title)| Panel {
                title: title.to_owned(),
                ..panel(table, &format!("{name} p99.9"))
            });
            ("Latency at p99.9 (lower is better)", panels.into(), |nanos| {
                format!("{} µs", number(nanos / 1e3))
            })
        }
        Part::Memory => {
            let rows = ["full", "churned"];
            let panels =
                rows.map(|state| panel(table, &format!("entry, {state}, capacity 100,000")));
            ("Heap bytes an entry (lower is better)", panels.into(), number)
        }
        Part::HitRatio => (
            "Hit ratio in percent, mean over capacities (higher is better)",
            trace_panels(table),
            number,
        ),
        Part::Scale => return scale_chart(table).map(Some),
        _ => return Ok(None),
    };
    let columns = if matches!(panels.len(), 2 | 4) { 2 } else { 3 };
    let lines = panels.len().div_ceil(columns);
    let bars = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0);
    let height = lines as u32 * (bars as u32 * BAR_PITCH as u32 + 44);
    let chart = chart(title, table, height, |body| {
        let areas = body.split_evenly((lines, columns));
        areas.iter().zip(&panels).try_for_each(|(area, panel)| draw_panel(area, panel, label))
    });
    chart.map(Some)
}

/// Charts show the caches; the maps are in the tables only.
fn caches(table: &Table) -> impl Iterator<Item = &'static str> {
    table.caches().into_iter().filter(|name| is_bounded(name))
}

fn panel(table: &Table, row: &str) -> Panel {
    let bars = caches(table).filter_map(|cache| Some((cache, table.get(row, cache)?)));
    Panel { title: row.to_owned(), bars: bars.collect() }
}

fn trace_panels(table: &Table) -> Vec<Panel> {
    let cases: Vec<_> = table
        .rows
        .iter()
        .filter_map(|(name, row)| Some((name.rsplit_once(", ")?.0, row)))
        .collect();
    let traces = cases.chunk_by(|a, b| a.0 == b.0).map(|rows| {
        let mean = |cache| rows.iter().map(|(_, row)| row[cache]).sum::<f64>() / rows.len() as f64;
        Panel {
            title: rows[0].0.to_owned(),
            bars: caches(table).map(|cache| (cache, mean(cache))).collect(),
        }
    });
    let all = Panel { title: "all cases".to_owned(), ..panel(table, MEAN) };
    [all].into_iter().chain(traces).collect()
}

/// plotters divides a font's size by 1.24 when it writes SVG.
fn font(pixels: f64, weight: FontStyle, colour: &RGBColor, align: HPos) -> TextStyle<'static> {
    FontDesc::new(FontFamily::SansSerif, pixels * 1.24, weight)
        .color(colour)
        .pos(Pos::new(align, VPos::Center))
}

fn chart(
    title: &'static str,
    table: &Table,
    height: u32,
    draw_body: impl FnOnce(&Area) -> Result<()>,
) -> Result<Chart> {
    let mut svg = String::new();
    {
        let root =
            SVGBackend::with_string(&mut svg, (WIDTH, HEADING_HEIGHT + height)).into_drawing_area();
        let (heading, body) = root.split_vertically(HEADING_HEIGHT);
        heading.draw_text(title, &font(18.0, FontStyle::Bold, &INK, HPos::Left), (8, 16))?;
        heading.draw_text(
            &table.machine,
            &font(13.0, FontStyle::Normal, &INK, HPos::Left),
            (8, 40),
        )?;
        draw_body(&body)?;
        root.present()?;
    }
    Ok(Chart { title, svg })
}

/// Bars start at zero, and each panel has its own scale.
fn draw_panel(area: &Area, panel: &Panel, label: fn(f64) -> String) -> Result<()> {
    const LEFT: i32 = 98;
    area.draw_text(&panel.title, &font(14.0, FontStyle::Bold, &INK, HPos::Left), (8, 12))?;
    let widest_label = panel.bars.iter().map(|&(_, value)| label(value).len()).fold(4, usize::max);
    let room = area.dim_in_pixel().0 as i32 - LEFT - 9 * widest_label as i32 - 16;
    let largest = panel.bars.iter().map(|&(_, value)| value).fold(f64::MIN_POSITIVE, f64::max);
    for (&(cache, value), line) in panel.bars.iter().zip(0..) {
        let (fill, ink, weight) = match cache {
            HERDLESS => (OURS, OURS, FontStyle::Bold),
            _ => (PEER, INK, FontStyle::Normal),
        };
        let middle = 37 + line * BAR_PITCH;
        let right = LEFT + ((value / largest * f64::from(room)) as i32).max(1);
        area.draw(&Rectangle::new([(LEFT, middle - 8), (right, middle + 7)], fill.filled()))?;
        area.draw_text(cache, &font(13.0, weight, &ink, HPos::Right), (LEFT - 8, middle))?;
        area.draw_text(&label(value), &font(13.0, weight, &ink, HPos::Left), (right + 6, middle))?;
    }
    Ok(())
}

fn scale_chart(table: &Table) -> Result<Chart> {
    const COLOURS: [RGBColor; 6] = [
        OURS,
        RGBColor(0x33, 0x88, 0xdd),
        RGBColor(0xa8, 0x6b, 0xd6),
        RGBColor(0x2f, 0x9e, 0x6e),
        RGBColor(0xb0, 0x8a, 0x1e),
        INK,
    ];
    let values = || table.rows.values().flat_map(|row| row.values().copied());
    let range = 0.8 * values().fold(f64::MAX, f64::min)..1.2 * values().fold(0.0, f64::max);
    let text = font(13.0, FontStyle::Normal, &INK, HPos::Left);
    chart("Nanoseconds an operation by number of entries (lower is better)", table, 340, |body| {
        let (legend, plots) = body.split_vertically(28);
        for ((cache, colour), place) in caches(table).zip(&COLOURS).zip(0..) {
            let left = 8 + 130 * place;
            legend.draw(&Rectangle::new([(left, 6), (left + 18, 10)], colour.filled()))?;
            legend.draw_text(cache, &text, (left + 24, 8))?;
        }
        for (area, (workload, threads)) in plots.split_evenly((1, CASES.len())).iter().zip(CASES) {
            area.draw_text(
                &row(workload.name(), threads),
                &font(14.0, FontStyle::Bold, &INK, HPos::Left),
                (8, 12),
            )?;
            let mut plot = ChartBuilder::on(area)
                .margin_top(32)
                .margin_right(24)
                .x_label_area_size(28)
                .y_label_area_size(52)
                .build_cartesian_2d(0..SIZES.len() - 1, range.clone().log_scale())?;
            plot.configure_mesh()
                .disable_x_mesh()
                .axis_style(INK)
                .bold_line_style(INK.mix(0.35))
                .light_line_style(INK.mix(0.12))
                .label_style(text.clone())
                .x_label_formatter(&|&place| SIZES[place].1.to_owned())
                .y_label_formatter(&|&nanos| format!("{nanos:.0}"))
                .draw()?;
            for (cache, colour) in caches(table).zip(&COLOURS) {
                let point = |place: usize| {
                    Some((place, table.get(&sized_row(SIZES[place].1, workload, threads), cache)?))
                };
                let style = colour.stroke_width(if cache == HERDLESS { 4 } else { 2 });
                plot.draw_series(LineSeries::new((0..SIZES.len()).filter_map(point), style))?;
            }
        }
        Ok(())
    })
}
