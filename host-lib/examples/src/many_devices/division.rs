//! Cutting a range into waves, and a wave among devices. Every rank works out the same.

use std::ops::Range;

/// The first waves are small, because they are divided before any speed is known.
pub const WAVES: [f64; 14] = [1.0, 1.0, 1.0, 1.0, 4.0, 8.0, 8.0, 8.0, 8.0, 8.0, 6.0, 5.0, 3.0, 2.0];

/// Consecutive parts of `range` in proportion to `weights`, each a whole number of `grain`s.
pub fn divide(range: Range<usize>, grain: usize, weights: &[f64]) -> Vec<Range<usize>> {
    let (total, grains) = (weights.iter().sum::<f64>(), (range.len() / grain) as f64);
    let (mut so_far, mut start) = (0.0, range.start);
    let part = |weight: &f64| {
        so_far += weight;
        let end = range.start + grain * (grains * so_far / total).round() as usize;
        std::mem::replace(&mut start, end)..end
    };
    weights.iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_device_that_is_three_times_as_fast_gets_three_times_the_work_and_none_is_lost() {
        assert_eq!(super::divide(64..384, 8, &[0.3, 0.1, 0.1]), [64..256, 256..320, 320..384]);
        assert_eq!(super::divide(0..8, 8, &[1.0; 3]), [0..0, 0..8, 8..8]);
    }
}
