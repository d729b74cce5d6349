"""What ``/stats`` reports, under nsqd's names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from simplensq.testing.embedded._nsqd.broker import Broker
from simplensq.testing.embedded._nsqd.client import Client
from simplensq.testing.embedded._nsqd.queues import Channel, Topic
from simplensq.testing.embedded._server import NSQ_VERSION

Stats = dict[str, Any]

_NO_DISK_AND_NO_TIMING = {
    "backend_depth": 0,
    "e2e_processing_latency": {"count": 0, "percentiles": None},
}


def collect(broker: Broker, topic: str | None, channel: str | None, with_clients: bool) -> Stats:
    """Describe the node, or only one ``topic`` or ``channel``. Some empty lists are null."""
    node = {"version": NSQ_VERSION, "health": "OK", "start_time": int(broker.started_at)}
    if topic and topic not in broker.topics:
        return {**node, "topics": None, "producers": None}
    topics = [
        _topic(each, channel, with_clients)
        for name, each in sorted(broker.topics.items())
        if (not topic or name == topic) and (not channel or channel in each.channels)
    ]
    producers = [_client(each, topic) for each in broker.clients if with_clients and each.published]
    return {**node, "topics": topics, "producers": producers or None}


def as_text(stats: Stats) -> str:
    return "".join(f"{line}\n" for line in _lines(stats))


def _lines(stats: Stats) -> Iterator[str]:
    yield f"nsqd v{stats['version']} (embedded in simplensq)"
    yield f"Health: {stats['health']}"
    for topic in stats["topics"] or ():
        yield "[{topic_name}] depth: {depth} msgs: {message_count}".format_map(topic)
        for channel in topic["channels"]:
            yield (
                "   [{channel_name}] depth: {depth} inflt: {in_flight_count} def: {deferred_count}"
                " re-q: {requeue_count} timeout: {timeout_count} msgs: {message_count}"
            ).format_map(channel)


def _topic(topic: Topic, only_channel: str | None, with_clients: bool) -> Stats:
    return {
        "topic_name": topic.name,
        "channels": [
            _channel(channel, with_clients)
            for name, channel in sorted(topic.channels.items())
            if not only_channel or name == only_channel
        ],
        "depth": len(topic.backlog),
        "message_count": topic.message_count,
        "message_bytes": topic.message_bytes,
        "paused": topic.paused,
        **_NO_DISK_AND_NO_TIMING,
    }


def _channel(channel: Channel, with_clients: bool) -> Stats:
    clients = sorted(channel.clients, key=lambda client: client.connected_at)
    return {
        "channel_name": channel.name,
        "depth": len(channel.queue),
        "in_flight_count": len(channel.in_flight),
        "deferred_count": len(channel.deferred),
        "message_count": channel.message_count,
        "requeue_count": channel.requeue_count,
        "timeout_count": channel.timeout_count,
        "client_count": len(clients),
        "clients": [_client(client) for client in clients] if with_clients else None,
        "paused": channel.paused,
        **_NO_DISK_AND_NO_TIMING,
    }


def _client(client: Client, only_topic: str | None = None) -> Stats:
    settings, tls, auth = client.settings, client.stream.tls, client.auth
    left_out_if_empty = {
        "pub_counts": [
            {"topic": topic, "count": count}
            for topic, count in client.published.items()
            if not only_topic or topic == only_topic
        ],
        "authed": auth is not None,
        "auth_identity": auth and auth.identity,
        "auth_identity_url": auth and auth.identity_url,
    }
    return {
        "client_id": settings.client_id,
        "hostname": settings.hostname,
        "version": "V2",
        "remote_address": str(client.stream.peer),
        "state": client.state.value,
        "ready_count": client.ready_count,
        "in_flight_count": client.in_flight_count,
        "message_count": client.message_count,
        "finish_count": client.finish_count,
        "requeue_count": client.requeue_count,
        "connect_ts": int(client.connected_at),
        "sample_rate": settings.sample_rate,
        "deflate": settings.deflate,
        "snappy": settings.snappy,
        "user_agent": settings.user_agent,
        "tls": tls is not None,
        "tls_cipher_suite": tls.cipher if tls else "",
        "tls_version": tls.version if tls else "",
        "tls_negotiated_protocol": "",
        "tls_negotiated_protocol_is_mutual": tls is not None,
        **{name: value for name, value in left_out_if_empty.items() if value},
    }
