<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="512000" sizeY="512000"><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="fixture" version="1"/>
<pixels sizeX="256" sizeY="256"><dimension sizeX="256" sizeY="256" r="0" ifd="0"/></pixels>
<view sizeX="128000" sizeY="128000" offsetX="160000" offsetY="96000" spacingZ="0"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>
