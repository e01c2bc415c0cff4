//! The product in host memory.
#![allow(unsafe_code)]

use crate::product::{Line, Product};
use anyhow::{Context, Result, ensure};
use dpucoll::{Buffer, Collective, Request, Session};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub struct OnCpu {
    session: Session,
    lines: [Line; 2],
    c: Vec<f32>,
    travelling: VecDeque<Request<Buffer<f32>>>,
    spare: VecDeque<Buffer<f32>>,
}

impl OnCpu {
    pub fn new(session: Session, lines: [Line; 2]) -> Self {
        let c = vec![0.0; lines[0].width * lines[1].width];
        Self { session, lines, c, travelling: VecDeque::new(), spare: VecDeque::new() }
    }
}

impl Product for OnCpu {
    fn request(&mut self, panel: &Range<usize>) -> Result<()> {
        for line in &self.lines {
            let (owner, elements) = line.locate(panel);
            let spare = self.spare.pop_front().filter(|spare| spare.len() == elements.len());
            let mut buffer = spare.map_or_else(|| self.session.alloc(elements.len()), Ok)?;
            if owner == line.team.rank() {
                buffer.copy_from_slice(&line.block[elements]);
            }
            self.travelling.push_back(line.team.post(Collective::broadcast(owner), buffer)?);
        }
        Ok(())
    }

    fn add(&mut self, depth: usize) -> Result<Duration> {
        let (since, [m, n]) = (Instant::now(), self.lines.each_ref().map(|line| line.width));
        let mut next =
            || anyhow::Ok(self.travelling.pop_front().context("no panel is coming")?.wait()?);
        let (a, b, waited) = (next()?, next()?, since.elapsed());
        ensure!((a.len(), b.len()) == (depth * m, depth * n), "a panel has the wrong size");
        let (c, [down_m, down_n]) = (self.c.as_mut_ptr(), [m as isize, n as isize]);
        // SAFETY: the sizes have just been checked.
        unsafe {
            matrixmultiply::sgemm(
                m,
                depth,
                n,
                1.0,
                a.as_ptr(),
                1,
                down_m,
                b.as_ptr(),
                down_n,
                1,
                1.0,
                c,
                down_n,
                1,
            )
        };
        self.spare.extend([a, b]);
        Ok(waited)
    }

    fn finish(&mut self) -> Result<Vec<f32>> {
        Ok(std::mem::take(&mut self.c))
    }
}
