//! Walks a stripe of a program's chunks in the order in which every node starts them.

use crate::schedule::{Program, Routine};
use crate::wire::Position;
use smallvec::SmallVec;

pub struct Cursor {
    stripe: u8,
    chunk: u64,
    /// The routines that have this chunk.
    routines: SmallVec<[u32; 8]>,
    next: usize,
}

impl Cursor {
    pub fn new(program: &Program, stripe: u8) -> Self {
        let routines = (0..program.routines.len() as u32).collect();
        let mut cursor = Self { stripe, chunk: 0, routines, next: 0 };
        cursor.skip_other_stripes(program);
        cursor
    }

    /// The next routine, and its chunk.
    pub fn peek(&self) -> Option<(usize, u64)> {
        self.routines.get(self.next).map(|routine| (*routine as usize, self.chunk))
    }

    pub fn has_passed(&self, program: &Program, position: Position) -> bool {
        self.peek().is_none_or(|(routine, chunk)| {
            position < Position { chunk, flow: program.routines[routine].id }
        })
    }

    /// Those that have a chunk still to come.
    pub fn routines_left<'a>(&self, program: &'a Program) -> impl Iterator<Item = &'a Routine> {
        self.routines.iter().enumerate().filter_map(move |(place, routine)| {
            let routine = &program.routines[*routine as usize];
            let next = (self.chunk + u64::from(place < self.next)..)
                .find(|at| self.has(program, routine, *at));
            program.has_chunk(routine, next?).then_some(routine)
        })
    }

    fn has(&self, program: &Program, routine: &Routine, chunk: u64) -> bool {
        program.choice.striping.is_in(self.stripe, routine.id, chunk)
    }

    pub fn step(&mut self, program: &Program) {
        self.step_once(program);
        self.skip_other_stripes(program);
    }

    fn skip_other_stripes(&mut self, program: &Program) {
        while self
            .peek()
            .is_some_and(|(routine, chunk)| !self.has(program, &program.routines[routine], chunk))
        {
            self.step_once(program);
        }
    }

    fn step_once(&mut self, program: &Program) {
        self.next += 1;
        if self.next == self.routines.len() {
            (self.chunk, self.next) = (self.chunk + 1, 0);
            self.routines
                .retain(|at| program.has_chunk(&program.routines[*at as usize], self.chunk));
        }
    }
}
