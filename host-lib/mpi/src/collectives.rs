//! MPI's collectives, each blocking, non-blocking and persistent, with `int` and with large counts.

use crate::abi::{Code, Word};
use crate::arguments::Shape::{Each, Listed, One, Own, Packed};
use crate::arguments::{Arguments, Side, Width};
use crate::offload::{Form, route};
use crate::policy::Reason;
use crate::{narrowing, report};
use dpucoll_common::types::Kind;

/// Calls `$body` with each function's name, form and communicator, and two ways to pass it on: as it
/// is, or to the function with `int` counts after mapping its arguments.
macro_rules! every_form {
    ($blocking:literal, $immediate:literal, $suffix:literal, ($($argument:ident),*), $body:expr) => {
        every_form!(@ ["MPI_", "PMPI_"], $blocking, $suffix, ($($argument,)* communicator), Form::Blocking, communicator, $body);
        every_form!(@ ["MPI_", "PMPI_"], $immediate, $suffix, ($($argument,)* communicator, request),
            Form::Immediate(request), communicator, $body);
        every_form!(@ ["MPI_", "PMPI_"], concat!($blocking, "_init"), $suffix, ($($argument,)* communicator, info, request),
            Form::Persistent(request), communicator, $body);
        every_form!(@ ["MPIX_", "PMPIX_"], concat!($blocking, "_init"), $suffix, ($($argument,)* communicator, info, request),
            Form::Persistent(request), communicator, $body);
    };
    (@ $prefixes:tt, $name:expr, $suffix:literal, ($($argument:ident),*), $form:expr, $communicator:ident, $body:expr) => {
        wrap!($prefixes, concat!($name, $suffix), ($($argument),*), |host| {
            $body($name, $form, $communicator, host, |map: &dyn Fn(Word) -> Word| host!($name $(, map($argument))*))
        });
    };
}

macro_rules! offloaded {
    ($($kind:ident $blocking:literal $immediate:literal $arguments:tt => $sides:expr, $op:expr, $root:expr;)*) => {$(
        offloaded!(@ $kind $blocking $immediate "" Int $arguments $sides, $op, $root);
        offloaded!(@ $kind $blocking $immediate "_c" Large $arguments $sides, $op, $root);
    )*};
    (@ $kind:ident $blocking:literal $immediate:literal $suffix:literal $width:ident $arguments:tt $sides:expr, $op:expr, $root:expr) => {
        every_form!($blocking, $immediate, $suffix, $arguments, (|name, form, communicator, host, with_ints| {
            let arguments = Arguments { kind: Kind::$kind, width: Width::$width, sides: $sides.into(), op: $op, root: $root };
            route(name, form, communicator, &arguments, || narrowing::pass(&arguments, form, communicator, host, with_ints))
        }));
    };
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

fn pass<T>(name: &'static str, _: Form, _: Word, host: impl FnOnce() -> Code, _: T) -> Code {
    report::count(name, Some(Reason::Collective));
    host()
}

// These are wrapped only to be counted.
every_form!("Scan", "Iscan", "", (from, to, m, r, op), pass);
every_form!("Exscan", "Iexscan", "", (from, to, m, r, op), pass);
every_form!("Alltoallw", "Ialltoallw", "", (from, n, from_places, s, to, m, to_places, r), pass);
every_form!("Neighbor_allgather", "Ineighbor_allgather", "", (from, n, s, to, m, r), pass);
every_form!(
    "Neighbor_allgatherv",
    "Ineighbor_allgatherv",
    "",
    (from, n, s, to, m, to_places, r),
    pass
);
every_form!("Neighbor_alltoall", "Ineighbor_alltoall", "", (from, n, s, to, m, r), pass);
every_form!(
    "Neighbor_alltoallv",
    "Ineighbor_alltoallv",
    "",
    (from, n, from_places, s, to, m, to_places, r),
    pass
);
every_form!(
    "Neighbor_alltoallw",
    "Ineighbor_alltoallw",
    "",
    (from, n, from_places, s, to, m, to_places, r),
    pass
);
