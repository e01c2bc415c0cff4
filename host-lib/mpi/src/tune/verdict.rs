//! From a race's noisy figures to a choice that a second race would repeat: what jobs do today stands, unless the
//! figures against it are beyond their own noise.

use crate::choice::table::Sizes;

/// A difference of less than this factor comes and goes with where the cores and the pages happen to lie.
const MARGIN: f64 = 1.5;
/// An offloaded non-blocking call also runs while the program computes, so it may take this many times longer.
const OVERLAP_ALLOWANCE: f64 = 2.0;

/// One collective at one size.
pub struct Cell {
    pub bytes: u64,
    pub is_offloaded_today: bool,
    pub can_overlap: bool,
    /// Our cost as a share of the host MPI's, in each pass.
    pub ratios: Vec<f64>,
}

impl Cell {
    pub fn median(&self) -> Option<f64> {
        let mut sorted = self.ratios.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied()
    }

    /// Whether the median is against today's choice by the margin, and no more than one pass is for it.
    fn contradicts_today(&self) -> bool {
        let allowance = if self.can_overlap { OVERLAP_ALLOWANCE } else { 1.0 };
        let loss =
            |ratio: f64| if self.is_offloaded_today { ratio / allowance } else { 1.0 / ratio };
        let passes_for_it = self.ratios.iter().filter(|ratio| loss(**ratio) <= 1.0).count();
        self.median().is_some_and(|median| loss(median) > MARGIN) && passes_for_it <= 1
    }
}

/// Whether to offload each. A real difference holds over a range of sizes, so one size alone changes nothing.
pub fn choices(cells: &[Cell]) -> Vec<bool> {
    let runs = cells.chunk_by(|a, b| {
        a.is_offloaded_today == b.is_offloaded_today
            && a.contradicts_today() == b.contradicts_today()
    });
    runs.flat_map(|run| {
        run.iter()
            .map(|cell| cell.is_offloaded_today != (run.len() > 1 && cell.contradicts_today()))
    })
    .collect()
}

/// A cell stands for the sizes from half its own to twice its own. `None` if none is offloaded.
pub fn sizes(cells: &[Cell], choices: &[bool]) -> Option<Sizes> {
    let (mut ranges, mut first) = (Vec::new(), 0);
    for run in choices.chunk_by(|a, b| a == b) {
        let end = first + run.len();
        if run[0] {
            let from = if first == 0 { 0 } else { cells[first].bytes / 2 };
            ranges.push(from..cells.get(end).map_or(Sizes::NO_END, |next| next.bytes / 2));
        }
        first = end;
    }
    (!ranges.is_empty()).then(|| Sizes(ranges.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(today: [bool; 4], ratios: [&[f64]; 4]) -> Option<String> {
        let cells: [_; 4] = std::array::from_fn(|index| Cell {
            bytes: 1024 << (2 * index),
            is_offloaded_today: today[index],
            can_overlap: false,
            ratios: ratios[index].to_vec(),
        });
        sizes(&cells, &choices(&cells)).map(String::from)
    }

    const WON: &[f64] = &[0.5, 0.4, 0.6, 0.5, 1.1];
    const LOST: &[f64] = &[2.0, 2.5, 1.9, 3.0, 2.2];

    #[test]
    fn a_clear_difference_over_a_range_of_sizes_is_recorded() {
        assert_eq!(table([false; 4], [LOST, LOST, WON, WON]).as_deref(), Some("8KiB.."));
        assert_eq!(table([true; 4], [WON, LOST, LOST, WON]).as_deref(), Some("0B..2KiB, 32KiB.."));
    }

    #[test]
    fn a_slight_or_noisy_or_lone_difference_changes_nothing() {
        for unclear in [&[0.9; 5][..], &[0.3, 0.4, 0.5, 1.2, 1.4], &[]] {
            assert_eq!(table([false; 4], [unclear; 4]), None);
        }
        assert_eq!(table([true; 4], [WON, LOST, WON, WON]).as_deref(), Some("0B.."));
    }
}
