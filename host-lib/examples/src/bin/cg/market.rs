//! Reads this rank's rows from a Matrix Market file.

use crate::matrix::Rows;
use anyhow::{Context, Result, bail, ensure};
use dpucoll::Team;
use std::path::Path;

pub fn read(path: &Path, team: &Team) -> Result<Rows> {
    let bytes = std::fs::read(path)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty());
    let banner = lines.next().map_or(String::new(), |(line, _)| line.to_lowercase());
    let is_symmetric = match banner.split_whitespace().collect::<Vec<_>>()[..] {
        [
            "%%matrixmarket",
            "matrix",
            "coordinate",
            "real" | "integer",
            form @ ("general" | "symmetric"),
        ] => form == "symmetric",
        _ => bail!(
            "expected UTF-8 that starts \"%%MatrixMarket matrix coordinate real\", and then \"general\" or \"symmetric\""
        ),
    };
    let mut triples = lines.filter(|(line, _)| !line.starts_with('%')).map(|(line, number)| {
        triple(line)
            .map(|triple| (triple, number))
            .with_context(|| format!("line {number}: expected two whole numbers and a value"))
    });

    let ((size, columns, promised), _) = triples.next().context("it has no line of sizes")??;
    ensure!(size == columns && size > 0, "the matrix is {size} by {columns}, and must be square");
    ensure!(size <= text.len(), "it is too short to hold a diagonal of {size}");
    let (mut rows, mut found) = (Rows::empty(size, team), 0.0);
    for entry in triples {
        let ((row, column, value), number) = entry?;
        ensure!(
            [row, column].iter().all(|index| (1..=size).contains(index)),
            "line {number}: rows and columns go from 1 to {size}"
        );
        rows.add(row - 1, column - 1, value);
        if is_symmetric && row != column {
            rows.add(column - 1, row - 1, value);
        }
        found += 1.0;
    }
    ensure!(found == promised, "it promises {promised} entries, and has {found}");
    Ok(rows)
}

fn triple(line: &str) -> Option<(usize, usize, f64)> {
    let [row, column, value] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    // Fortran writes exponents with a D.
    let value =
        value.replace(['d', 'D'], "e").parse().ok().filter(|value: &f64| value.is_finite())?;
    Some((row.parse().ok()?, column.parse().ok()?, value))
}
