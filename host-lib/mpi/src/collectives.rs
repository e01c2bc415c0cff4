//! MPI's collectives, each blocking, non-blocking and persistent, with `int` and with large counts.

use crate::arguments::Shape::{Each, Listed, One, Own, Packed};
use crate::arguments::{Arguments, Side, Width};
use crate::offload::{Form, route};
use crate::policy::Reason;
use crate::report;
use dpucoll_common::types::Kind;

/// Calls `$body` with each function's name, form, width and communicator, and the way to pass it on.
macro_rules! every_form {
    ($blocking:literal, $immediate:literal, $arguments:tt, $body:expr) => {
        every_form!(@ $blocking, $immediate, "", Width::Int, $arguments, $body);
        every_form!(@ $blocking, $immediate, "_c", Width::Large, $arguments, $body);
    };
    (@ $blocking:literal, $immediate:literal, $suffix:literal, $width:expr, ($($argument:ident),*), $body:expr) => {
        wrap!(concat!($blocking, $suffix), ($($argument,)* communicator),
            |host| $body($blocking, Form::Blocking, $width, communicator, host));
        wrap!(concat!($immediate, $suffix), ($($argument,)* communicator, request),
            |host| $body($immediate, Form::Immediate(request), $width, communicator, host));
        every_form!(@persistent ["MPI_", "PMPI_"], $blocking, $suffix, $width, ($($argument),*), $body);
        every_form!(@persistent ["MPIX_", "PMPIX_"], $blocking, $suffix, $width, ($($argument),*), $body);
    };
    (@persistent $prefixes:tt, $blocking:literal, $suffix:literal, $width:expr, ($($argument:ident),*), $body:expr) => {
        wrap!($prefixes, concat!($blocking, "_init", $suffix), ($($argument,)* communicator, info, request),
            |host| $body(concat!($blocking, "_init"), Form::Persistent(request), $width, communicator, host));
    };
}

macro_rules! offloaded {
    ($($kind:ident $blocking:literal $immediate:literal $arguments:tt => $sides:expr, $op:expr, $root:expr;)*) => {$(
        every_form!($blocking, $immediate, $arguments, (|name, form, width, communicator, host| {
            route(name, form, communicator, &Arguments { kind: Kind::$kind, width, sides: $sides.into(), op: $op, root: $root }, host)
        }));
    )*};
}

// A call sends `n` of type `s` from buffer `from`, and receives `m` of type `r` in buffer `to`.
offloaded! {
    Barrier "Barrier" "Ibarrier" () => None, 0, 0;
    Broadcast "Bcast" "Ibcast" (to, m, r, root) => [Side(to, One(m), r); 2], 0, root;
    Allreduce "Allreduce" "Iallreduce" (from, to, m, r, op) => [Side(from, One(m), r), Side(to, One(m), r)], op, 0;
    Reduce "Reduce" "Ireduce" (from, to, m, r, op, root) => [Side(from, One(m), r), Side(to, One(m), r)], op, root;
    ReduceScatter "Reduce_scatter_block" "Ireduce_scatter_block" (from, to, m, r, op)
        => [Side(from, Each(m), r), Side(to, One(m), r)], op, 0;
    ReduceScatterv "Reduce_scatter" "Ireduce_scatter" (from, to, m, r, op)
        => [Side(from, Packed(m), r), Side(to, Own(m), r)], op, 0;
    Allgather "Allgather" "Iallgather" (from, n, s, to, m, r) => [Side(from, One(n), s), Side(to, Each(m), r)], 0, 0;
    Allgatherv "Allgatherv" "Iallgatherv" (from, n, s, to, m, to_places, r)
        => [Side(from, One(n), s), Side(to, Listed(m, to_places), r)], 0, 0;
    Alltoall "Alltoall" "Ialltoall" (from, n, s, to, m, r) => [Side(from, Each(n), s), Side(to, Each(m), r)], 0, 0;
    Alltoallv "Alltoallv" "Ialltoallv" (from, n, from_places, s, to, m, to_places, r)
        => [Side(from, Listed(n, from_places), s), Side(to, Listed(m, to_places), r)], 0, 0;
    Gather "Gather" "Igather" (from, n, s, to, m, r, root) => [Side(from, One(n), s), Side(to, Each(m), r)], 0, root;
    Gatherv "Gatherv" "Igatherv" (from, n, s, to, m, to_places, r, root)
        => [Side(from, One(n), s), Side(to, Listed(m, to_places), r)], 0, root;
    Scatter "Scatter" "Iscatter" (from, n, s, to, m, r, root) => [Side(from, Each(n), s), Side(to, One(m), r)], 0, root;
    Scatterv "Scatterv" "Iscatterv" (from, n, from_places, s, to, m, r, root)
        => [Side(from, Listed(n, from_places), s), Side(to, One(m), r)], 0, root;
}

fn pass(name: &'static str, _: Form, _: Width, _: usize, host: impl FnOnce() -> i32) -> i32 {
    report::count(name, Some(Reason::Collective));
    host()
}

// These are wrapped only to be counted.
every_form!("Scan", "Iscan", (from, to, m, r, op), pass);
every_form!("Exscan", "Iexscan", (from, to, m, r, op), pass);
every_form!("Alltoallw", "Ialltoallw", (from, n, from_places, s, to, m, to_places, r), pass);
every_form!("Neighbor_allgather", "Ineighbor_allgather", (from, n, s, to, m, r), pass);
every_form!("Neighbor_allgatherv", "Ineighbor_allgatherv", (from, n, s, to, m, to_places, r), pass);
every_form!("Neighbor_alltoall", "Ineighbor_alltoall", (from, n, s, to, m, r), pass);
every_form!(
    "Neighbor_alltoallv",
    "Ineighbor_alltoallv",
    (from, n, from_places, s, to, m, to_places, r),
    pass
);
every_form!(
    "Neighbor_alltoallw",
    "Ineighbor_alltoallw",
    (from, n, from_places, s, to, m, to_places, r),
    pass
);
