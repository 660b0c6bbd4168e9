"""These have moved. Import them from where this file does."""

from dpfix.analysis.domain.facts import StaleUse as StaleUse
from dpfix.analysis.domain.facts import Write as Write
from dpfix.analysis.domain.values import Meeting as Meeting
from dpfix.analysis.domain.values import Move as Move
from dpfix.analysis.domain.values import Origin as Origin
