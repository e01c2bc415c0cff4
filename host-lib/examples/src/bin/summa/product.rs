//! One rank's blocks of the three matrices, wherever they are kept.

use anyhow::Result;
use dpucoll::Team;
use std::ops::Range;
use std::time::Duration;

/// A row or a column of the grid, and this rank's block of the matrix whose panels travel along it.
/// The block is stored with k as its slower index, so that a panel is one run of it.
pub struct Line {
    pub team: Team,
    pub block: Vec<f32>,
    /// The extent of the block's other index.
    pub width: usize,
    /// How much of k each rank of the line holds.
    pub depth: usize,
}

impl Line {
    /// The rank that holds a panel, and its elements in that rank's block.
    pub fn locate(&self, panel: &Range<usize>) -> (u32, Range<usize>) {
        let start = panel.start % self.depth * self.width;
        ((panel.start / self.depth) as u32, start..start + panel.len() * self.width)
    }
}

/// C is m by n. A panel of A is stored transposed, as its depth by m, and one of B as its depth by n.
pub trait Product {
    /// Starts broadcasting a panel of each.
    fn request(&mut self, panel: &Range<usize>) -> Result<()>;
    /// Adds the product of the earliest two to C. Returns how long the host waited for them.
    fn add(&mut self, depth: usize) -> Result<Duration>;
    fn finish(&mut self) -> Result<Vec<f32>>;
}
