"""plan -> dedup -> write -> consolidate -> verify -> gate -> publish, and check beside them.

Each stage is a plain function. They talk through the staging area and return small receipts, so
they run alike on threads and on a cluster, and a second run resumes the first.
"""
