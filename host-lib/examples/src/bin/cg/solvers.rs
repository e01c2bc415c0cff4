//! Conjugate gradient in two forms. The classic one waits for two reductions in each iteration. The
//! pipelined one, of Ghysels and Vanroose, has one, which runs beside the preconditioner and the product.

use crate::matrix::Matrix;
use anyhow::{Result, ensure};
use dpucoll::{Collective, Op, Request, Team};
use std::time::{Duration, Instant};

pub struct Solver {
    pub matrix: Matrix,
    team: Team,
    tolerance: f64,
    most_iterations: u32,
    pub iterations: u32,
    pub reduction_wait: Duration,
}

/// y = x + scale × y
fn extend(y: &mut [f64], scale: f64, x: &[f64]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x + scale * *y);
}

/// y += scale × x
fn add(y: &mut [f64], scale: f64, x: &[f64]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += scale * x);
}

impl Solver {
    pub fn new(matrix: Matrix, team: &Team, tolerance: f64, most_iterations: u32) -> Self {
        Self {
            matrix,
            team: team.clone(),
            tolerance,
            most_iterations,
            iterations: 0,
            reduction_wait: Duration::ZERO,
        }
    }

    fn start_dots(&self, pairs: &[(&[f64], &[f64])]) -> Result<Request<Vec<f64>>> {
        let dots: Vec<f64> =
            pairs.iter().map(|(a, b)| a.iter().zip(*b).map(|(a, b)| a * b).sum()).collect();
        Ok(self.team.post(Collective::allreduce(Op::Sum), dots)?)
    }

    fn finish_dots(&mut self, request: Request<Vec<f64>>) -> Result<Vec<f64>> {
        let since = Instant::now();
        let dots = request.wait()?;
        self.reduction_wait += since.elapsed();
        Ok(dots)
    }

    fn precondition(&self, r: &[f64], u: &mut [f64]) {
        u.iter_mut()
            .zip(r)
            .zip(&self.matrix.diagonal)
            .for_each(|((u, r), diagonal)| *u = r / diagonal);
    }

    /// Takes the square of the residual, and of the first one.
    fn is_done(&self, now: f64, first: f64) -> bool {
        now <= self.tolerance.powi(2) * first || self.iterations == self.most_iterations
    }

    fn step_length(&mut self, gamma: f64, curvature: f64) -> Result<f64> {
        ensure!(
            curvature > 0.0,
            "the matrix is not positive definite, or the tolerance is below what rounding allows"
        );
        self.iterations += 1;
        Ok(gamma / curvature)
    }

    pub fn classic(&mut self, b: &[f64]) -> Result<Vec<f64>> {
        let [mut x, mut u, mut p, mut s] = [(); 4].map(|()| vec![0.0; b.len()]);
        let (mut r, mut first, mut last_gamma) = (b.to_vec(), None, f64::INFINITY);
        loop {
            self.precondition(&r, &mut u);
            let dots = self.finish_dots(self.start_dots(&[(&r, &u), (&r, &r)])?)?;
            if self.is_done(dots[1], *first.get_or_insert(dots[1])) {
                return Ok(x);
            }
            extend(&mut p, dots[0] / last_gamma, &u);
            self.matrix.multiply(&p, &mut s)?;
            let curvature = self.finish_dots(self.start_dots(&[(&p, &s)])?)?[0];
            let alpha = self.step_length(dots[0], curvature)?;
            add(&mut x, alpha, &p);
            add(&mut r, -alpha, &s);
            last_gamma = dots[0];
        }
    }

    /// Beside r and p it keeps u = M⁻¹r, w = Au, s = Ap, q = M⁻¹s and z = Aq, each by a recurrence.
    pub fn pipelined(&mut self, b: &[f64]) -> Result<Vec<f64>> {
        let [mut x, mut u, mut w, mut m, mut n, mut p, mut s, mut q, mut z] =
            [(); 9].map(|()| vec![0.0; b.len()]);
        let (mut r, mut first, mut last_gamma, mut alpha) = (b.to_vec(), None, f64::INFINITY, 1.0);
        self.precondition(&r, &mut u);
        self.matrix.multiply(&u, &mut w)?;
        loop {
            let request = self.start_dots(&[(&r, &u), (&r, &r), (&w, &u)])?;
            self.precondition(&w, &mut m);
            self.matrix.multiply(&m, &mut n)?;
            let dots = self.finish_dots(request)?;
            if self.is_done(dots[1], *first.get_or_insert(dots[1])) {
                return Ok(x);
            }
            let (gamma, beta) = (dots[0], dots[0] / last_gamma);
            alpha = self.step_length(gamma, dots[2] - beta * gamma / alpha)?;
            for (direction, source) in [(&mut z, &n), (&mut q, &m), (&mut s, &w), (&mut p, &u)] {
                extend(direction, beta, source);
            }
            for (vector, scale, direction) in [
                (&mut x, alpha, &p),
                (&mut r, -alpha, &s),
                (&mut u, -alpha, &q),
                (&mut w, -alpha, &z),
            ] {
                add(vector, scale, direction);
            }
            last_gamma = gamma;
        }
    }
}
