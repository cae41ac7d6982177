"""The reference's scheduler, each with one of its rules broken."""

from dataclasses import replace
from typing import get_args

from multikv_contract import Ability, trace
from multikv_reference import ReferenceBackend
from multikv_reference.scheduler import ListScheduler


class Faulty(ListScheduler):
    """A subclass is a backend too, for `--backend faulty_schedulers:Name`."""

    abilities = get_args(Ability)

    def __init__(self, *arguments):
        if arguments:
            super().__init__(*arguments)

    def scheduler(self, topology, plan, options, serving):
        return type(self)(ReferenceBackend().allocator(plan, options), plan, options, serving)


class IgnoresSalt(Faulty):
    def submit(self, request):
        super().submit(replace(request, salt=None))


class IgnoresAdapter(Faulty):
    def submit(self, request):
        super().submit(replace(request, adapter=None))


class IgnoresMedia(Faulty):
    def submit(self, request):
        super().submit(replace(request, media=()))


class IgnoresHitLimit(Faulty):
    def submit(self, request):
        super().submit(replace(request, max_hit=None))


class IgnoresStop(Faulty):
    def submit(self, request):
        super().submit(replace(request, stop=None))


class KeepsCacheAtReset(Faulty):
    def _reset(self):
        super()._reset()
        self._resets = 0


class LoadsBesideSteps(Faulty):
    def _admit(self):
        in_flight, self._in_flight = self._in_flight, []
        super()._admit()
        self._in_flight = in_flight
        return True


class UsesFailedLoad(Faulty):
    def _preempt(self, job, *, for_room):
        if for_room or not job.private:
            super()._preempt(job, for_room=for_room)


class FreesUnderSend(Faulty):
    def _end(self, job, reason):
        super()._end(job, reason)
        if job in self._sending:
            self._allocator.free(job.name)
            self._allocator.admit(job.name, [0])


class LeaksOnAbort(Faulty):
    def _end(self, job, reason):
        if reason == "aborted" and job in self._running and not job.sampling:
            self._allocator.fork(job.name, f"lost {job.name}")
        super()._end(job, reason)


class ForgetsThePreempted(Faulty):
    def _preempt(self, job, *, for_room):
        super()._preempt(job, for_room=for_room)
        self._waiting.remove(job)


class PadsIntoBlockOne(Faulty):
    def _report_step(self, batch, step):
        super()._report_step(batch, step)
        padding = ((0, self._plan.groups[0].block_tokens),) * bool(self._trace[-1].padding)
        self._trace[-1] = replace(self._trace[-1], padding=padding)


class BreaksItsPromise(Faulty):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if arguments and self.header.reuse:
            self.header = replace(self.header, reuse=replace(self.header.reuse, promised=True))

    def submit(self, request):
        super().submit(replace(request, max_hit=0))


class Crashes(Faulty):
    def _accept(self, sample):
        raise KeyError(sample.job.name)


class NeverSteps(Faulty):
    def tick(self, tick):
        return [trace.Step(())]
