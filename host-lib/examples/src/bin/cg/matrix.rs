//! A sparse matrix whose rows are divided among the ranks. A product fetches the *halo*, the other
//! ranks' elements that these rows touch, while it multiplies the rest.

use anyhow::{Result, ensure};
use dpucoll::{Block, Collective, Team};
use std::ops::Range;
use std::time::{Duration, Instant};

/// This rank's rows, as they are gathered.
pub struct Rows {
    pub own: Range<usize>,
    per_rank: usize,
    entries: Vec<(usize, usize, f64)>,
}

impl Rows {
    pub fn empty(size: usize, team: &Team) -> Self {
        let per_rank = size.div_ceil(team.size() as usize);
        let start = (team.rank() as usize * per_rank).min(size);
        Self { own: start..size.min(start + per_rank), per_rank, entries: Vec::new() }
    }

    pub fn add(&mut self, row: usize, column: usize, value: f64) {
        if self.own.contains(&row) {
            self.entries.push((row - self.own.start, column, value));
        }
    }

    /// The seven-point Laplacian.
    pub fn poisson(side: usize, team: &Team) -> Self {
        let mut rows = Self::empty(side.pow(3), team);
        for row in rows.own.clone() {
            rows.add(row, row, 6.0);
            for stride in [1, side, side * side] {
                let place = row / stride % side;
                let neighbours =
                    [(place > 0).then(|| row - stride), (place + 1 < side).then(|| row + stride)];
                neighbours.into_iter().flatten().for_each(|column| rows.add(row, column, -1.0));
            }
        }
        rows
    }
}

pub struct Matrix {
    team: Team,
    pub diagonal: Vec<f64>,
    /// Entries in this rank's own columns, compressed by row.
    row_ends: Vec<usize>,
    inner: Vec<(u32, f64)>,
    /// The other entries: a row, a place in the halo, and a value.
    outer: Vec<(usize, usize, f64)>,
    /// How much of the halo each rank has, and which of our elements each wants.
    sources: Vec<u64>,
    wanted: Vec<Vec<u64>>,
    pub halo_wait: Duration,
}

impl Matrix {
    pub fn new(Rows { own, per_rank, mut entries }: Rows, team: &Team) -> Result<Self> {
        entries.sort_by_key(|entry| entry.0);
        let (inner, outer): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| own.contains(&entry.1));
        let mut diagonal = vec![0.0; own.len()];
        inner
            .iter()
            .filter(|(row, column, _)| own.start + row == *column)
            .for_each(|(row, _, value)| diagonal[*row] += value);
        let bad_row = diagonal.iter().position(|value| *value <= 0.0);
        ensure!(
            bad_row.is_none(),
            "the diagonal is not positive in row {}",
            own.start + bad_row.unwrap_or(0) + 1
        );

        let mut halo: Vec<u64> = outer.iter().map(|entry| entry.1 as u64).collect();
        halo.sort_unstable();
        halo.dedup();
        let (mut sources, mut counts) =
            (vec![0; team.size() as usize], vec![0; team.size() as usize]);
        halo.iter().for_each(|column| sources[*column as usize / per_rank] += 1);
        team.run(Collective::alltoall(), (&sources, &mut counts))?;
        let (blocks, mut asked) =
            (Block::packed(counts.iter().copied()), vec![0; counts.iter().sum::<u64>() as usize]);
        team.run(
            Collective::alltoallv(&Block::packed(sources.iter().copied()), &blocks),
            (&halo, &mut asked),
        )?;
        let locally = |block: &Block| {
            asked[block.offset as usize..][..block.count as usize]
                .iter()
                .map(|column| column - own.start as u64)
                .collect()
        };

        Ok(Self {
            team: team.clone(),
            row_ends: (0..own.len())
                .map(|row| inner.partition_point(|entry| entry.0 <= row))
                .collect(),
            inner: inner
                .iter()
                .map(|(_, column, value)| ((column - own.start) as u32, *value))
                .collect(),
            outer: outer
                .iter()
                .map(|(row, column, value)| {
                    (*row, halo.partition_point(|other| *other < *column as u64), *value)
                })
                .collect(),
            wanted: blocks.iter().map(locally).collect(),
            diagonal,
            sources,
            halo_wait: Duration::ZERO,
        })
    }

    pub fn multiply(&mut self, x: &[f64], product: &mut [f64]) -> Result<()> {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (peer, (wanted, count)) in (0..).zip(self.wanted.iter().zip(&self.sources)) {
            if !wanted.is_empty() {
                sends.push(self.team.post(
                    Collective::send(peer, 0),
                    wanted.iter().map(|row| x[*row as usize]).collect::<Vec<_>>(),
                )?);
            }
            if *count > 0 {
                receives.push(
                    self.team.post(Collective::receive(peer, 0), vec![0.0; *count as usize])?,
                );
            }
        }

        let mut start = 0;
        for (sum, end) in product.iter_mut().zip(&self.row_ends) {
            *sum = self.inner[start..*end]
                .iter()
                .map(|(column, value)| value * x[*column as usize])
                .sum();
            start = *end;
        }

        let since = Instant::now();
        let halo = receives
            .into_iter()
            .map(|receive| receive.wait())
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        self.halo_wait += since.elapsed();
        self.outer.iter().for_each(|(row, place, value)| product[*row] += value * halo[*place]);
        Ok(())
    }
}
