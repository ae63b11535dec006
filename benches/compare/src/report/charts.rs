//! SVG charts. They have no background, and colours that read on both white and black.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::common::driver::Op;
use crate::common::figures::number;
use crate::common::paired::BASELINE;
use crate::common::workload::{self, Keys, Shape, threads_label};
use crate::options::Part;
use crate::parts::hit_ratio::MEAN;
use crate::roster::{HERDLESS, MOKA, QUICK_CACHE, is_bounded, is_whole};
use crate::table::Table;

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
        Part::Loading => return loading_chart(table).map(Some),
        Part::Plain => {
            let cases = [
                ("read", 1),
                ("overwrite", 1),
                ("churn", 1),
                ("read", 2),
                ("overwrite", 2),
                ("churn", 2),
            ];
            let panels = cases.map(|(name, threads)| {
                panel(table, &format!("{name}, {}", threads_label(threads)))
            });
            (
                "Plain calls, as a multiple of quick_cache's speed (higher is better)",
                panels.into(),
                times,
            )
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
    table.columns().into_iter().filter(|name| is_bounded(name) && is_whole(name))
}

fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

fn panel(table: &Table, row: &str) -> Panel {
    let mut bars: Vec<_> =
        caches(table).filter_map(|cache| Some((cache, table.get(row, cache)?))).collect();
    // In a table of ratios the last column is quick_cache's own speed, and its ratio is 1.
    if bars.pop_if(|(cache, _)| *cache == BASELINE).is_some() {
        bars.insert(1, (QUICK_CACHE, 1.0));
    }
    Panel { title: row.to_owned(), bars }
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

/// A line for each loading workload and a panel for each thread count, all on one scale.
fn loading_chart(table: &Table) -> Result<Chart> {
    const LABELS: i32 = 280;
    const PANEL: i32 = 310;
    const TOP: i32 = 56;
    const PITCH: i32 = 34;
    let lines = workload::loading();
    let bottom = TOP + PITCH * lines.len() as i32;
    let ratios = table.rows.values().flat_map(|row| [row.get(HERDLESS), row.get(MOKA)]).flatten();
    let scale = f64::from(PANEL - 70) / ratios.copied().fold(1.0, f64::max);
    let title = "get_or_load, as a multiple of quick_cache's speed (longer is faster)";
    chart(title, table, bottom as u32 + 8, |area| {
        let (bold, plain) = (FontStyle::Bold, FontStyle::Normal);
        for (cache, colour, y) in [(HERDLESS, OURS, 12), (MOKA, PEER, 32)] {
            area.draw(&Rectangle::new([(8, y - 6), (26, y + 6)], colour.filled()))?;
            area.draw_text(cache, &font(13.0, plain, &INK, HPos::Left), (34, y))?;
        }
        for (threads, left) in [(1, LABELS), (2, LABELS + PANEL)] {
            let level = left + scale as i32;
            let heading = font(14.0, bold, &INK, HPos::Left);
            area.draw_text(&threads_label(threads), &heading, (left, 12))?;
            area.draw_text("quick_cache", &font(12.0, plain, &INK, HPos::Center), (level, 38))?;
            for (line, top) in lines.iter().zip((TOP..).step_by(PITCH as usize)) {
                let bars = [(HERDLESS, OURS, bold, top, 15), (MOKA, PEER, plain, top + 17, 8)];
                for (cache, colour, weight, top, height) in bars {
                    let Some(ratio) = table.get(&line.row(threads), cache) else { continue };
                    let right = left + ((ratio * scale) as i32).max(1);
                    let bar = [(left, top), (right, top + height)];
                    area.draw(&Rectangle::new(bar, colour.filled()))?;
                    // A label that would cross quick_cache's line goes past it.
                    let x = if (right..right + 50).contains(&level) { level } else { right };
                    let size = if cache == HERDLESS { 13.0 } else { 11.0 };
                    let text = font(size, weight, &colour, HPos::Left);
                    area.draw_text(&times(ratio), &text, (x + 5, top + height / 2 + 1))?;
                }
            }
            area.draw(&PathElement::new([(level, TOP - 8), (level, bottom - 4)], INK))?;
        }
        for (line, top) in lines.iter().zip((TOP..).step_by(PITCH as usize)) {
            let variant = line.title().split_off(line.name.len() + ", ".len());
            area.draw_text(
                &variant,
                &font(13.0, plain, &INK, HPos::Right),
                (LABELS - 10, top + 9),
            )?;
            if line.op == Op::LOAD && line.shape == Shape::Numbers {
                area.draw_text(line.name, &font(14.0, bold, &INK, HPos::Left), (8, top + 9))?;
                let meaning = font(12.0, plain, &INK, HPos::Left);
                area.draw_text(meaning_of(line.keys), &meaning, (8, top + 26))?;
            }
        }
        Ok(())
    })
}

fn meaning_of(keys: Keys) -> &'static str {
    match keys {
        Keys::Crowded => "hits beside 512 idle threads",
        Keys::Evicting { capacity: ..1_000, .. } => "a cache of 512 entries",
        Keys::Evicting { .. } => "most calls hit, some load",
        Keys::Unique => "every call loads and evicts",
        _ => "every call hits",
    }
}
